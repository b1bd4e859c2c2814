"""All of Dopamine's gin names that we translate."""

from dopamine_lm.compat import jax_names, tf_names

MODULES = tf_names.MODULES | jax_names.MODULES
# The last component of the module paths that may qualify a Dopamine name. `train` is TensorFlow's tf.train.
QUALIFIERS = {module.rpartition(".")[2] for module in MODULES} | {"train"}
CONSTANTS = tf_names.CONSTANTS | jax_names.CONSTANTS
PARTS = tf_names.PARTS | jax_names.PARTS  # the rule for each parameter of each configurable
AGENT_PARTS = tf_names.AGENT_PARTS | jax_names.AGENT_PARTS
# The parts that each environment factory reads.
ENVIRONMENTS = {
    "create_atari_environment": ("create_atari_environment", "AtariPreprocessing"),
    "create_gym_environment": ("create_gym_environment",),
    "create_minatar_env": ("create_minatar_env",),
}
EPSILON_FUNCTIONS = ("linearly_decaying_epsilon", "identity_epsilon")
NAMES = {*PARTS, *tf_names.NETWORKS, *jax_names.NETWORKS, *EPSILON_FUNCTIONS}
