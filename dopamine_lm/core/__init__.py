"""The Runner, the agent and the loop. It knows arrays and numbered actions; other packages plug the rest in."""
