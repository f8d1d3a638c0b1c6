"""OpenAI's protocol, with steering and confidence as extra fields."""
