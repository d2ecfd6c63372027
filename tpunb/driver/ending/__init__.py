"""How a slice ends: the table of endings, the idle limit, cost and budgets."""
