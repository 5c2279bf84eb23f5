"""`InferenceSession`: feeds, stages, control flow and the workspace."""

from runtime.session.inference_session import InferenceSession

__all__ = ["InferenceSession"]
