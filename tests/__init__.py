import pytest

pytest.register_assert_rewrite("tests.audit", "tests.invariants", "tests.services", "tests.twins")
