"""A family that we lack is refused, and the manual's way to wrap it works."""

import functools
import re

import pytest
import tiny_models
from helpers import CHECKOUT
from text import test_encoders as texts
from vision import test_pretrained as images

from dopamine_lm.errors import UserError
from dopamine_lm.text.transformer import TransformerEncoder

PAGE = "docs/reference/pretrained.md"


def wrapper(name, family, folder, **sizes):
    import tf_keras
    import transformers

    tf_keras.utils.set_random_seed(0)
    model = transformers.TFAutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes))
    model.build_in_name_scope()
    model.save_pretrained(folder, safe_serialization=True)
    (code,) = re.findall(r"```python\n(.*?)```", (CHECKOUT / PAGE).read_text(), re.DOTALL)
    example = {"__name__": f"other_models_{family}"}
    exec(code, example)
    return functools.partial(example[name], str(folder))


def test_the_refusal_names_the_way(edited_model):
    with pytest.raises(UserError, match=rf"'mobilebert', which is not supported.*a Keras layer of your own.*{PAGE}"):
        TransformerEncoder(edited_model("bert", model_type="mobilebert"))


@pytest.mark.full
def test_a_wrapped_text_model_learns(tmp_path):
    sizes = {"vocab_size": 12, "embedding_size": 8, "intra_bottleneck_size": 8, "initializer_range": 0.3}
    encoder = wrapper("MobileBert", "mobilebert", tmp_path, **tiny_models.BERT_SIZES | sizes)
    tiny_models.save_tokenizer("bert", tmp_path)
    texts.assert_solves_the_bandit(*texts.text_agent(encoder, epsilon_train=1.0), steps=2000)


@pytest.mark.full
def test_a_wrapped_vision_model_learns(tmp_path):
    import transformers

    transformers.ConvNextImageProcessor().save_pretrained(tmp_path)
    encoder = wrapper("RegNet", "regnet", tmp_path, **tiny_models.VISION_SIZES["resnet"], groups_width=16)
    images.assert_solves_the_bandit(*images.seeing(None, encoder=encoder), steps=1800)  # its random features are small
