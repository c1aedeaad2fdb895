"""Verified sequences: steps that count as done only once the resulting state says so."""

from fumehood.workflows.sequences.faces import AsyncSequence, Sequence
from fumehood.workflows.sequences.journal import Outcome, Transition
from fumehood.workflows.sequences.steps import Context, Step

__all__ = ["AsyncSequence", "Context", "Outcome", "Sequence", "Step", "Transition"]
