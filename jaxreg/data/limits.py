"""The size limits of formulas and designs, each checked before the work that it bounds."""

MAX_COLUMNS = 20_000  # of a design matrix, which also bounds the number of terms
MAX_FORMULA_LENGTH = 250_000  # characters
MAX_EXPRESSION_LENGTH = 50_000
MAX_INTERACTION_ORDER = 30
MAX_TERM_PRODUCTS = 400_000  # formed while a formula is expanded, including duplicates
MAX_PARENTHESIS_DEPTH = 50  # between terms
MAX_EXPRESSION_DEPTH = 200  # trees are traversed recursively, at three frames a level
