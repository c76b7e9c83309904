"""Which tokens a sample may draw next. The engine and a trainer that recomputes logprobs run this same code."""
