"""The agent and its parts: acting, exploring, losses and the compiled update."""
