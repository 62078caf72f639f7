"""What warm-up learns about a proposal: its step size and its metric."""
