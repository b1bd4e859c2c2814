"""Encoders and heads. The only package that imports transformers or tf_keras."""
