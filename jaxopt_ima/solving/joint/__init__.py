"""Both levels searched together, for systems whose budgets, messages or chains follow from the allocation."""
