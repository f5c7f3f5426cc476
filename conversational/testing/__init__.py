"""For users' own tests: a stand-in for a language model, and the backend contract as a pytest suite."""

from typing import TYPE_CHECKING

from conversational.testing.model import StandInModel

if TYPE_CHECKING:
    from conversational.testing.contract import BackendContract
else:

    def __getattr__(name: str) -> object:
        if name != "BackendContract":
            raise AttributeError(f"module 'conversational.testing' has no attribute {name!r}")
        import pytest  # Only the suite needs it.

        pytest.register_assert_rewrite("conversational.testing.contract")
        from conversational.testing.contract import BackendContract

        return BackendContract


__all__ = ["BackendContract", "StandInModel"]
