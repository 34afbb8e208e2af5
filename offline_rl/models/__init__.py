"""Networks: encoders, memory, and heads for actions and values."""
