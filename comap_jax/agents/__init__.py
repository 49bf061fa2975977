"""How an action is chosen. An agent is a coroutine over the models, and has no access to the environment."""
