"""What draws say about their own quality."""
