"""`env.agent`: a function that plays an episode by itself, and asks the policy through OpenAI's API."""
