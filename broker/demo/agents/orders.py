"""An MCP agent that knows the demo's orders."""

from mcp.server import MCPServer

ORDERS = {"4417": "left the Leipzig depot on Tuesday and is due on Friday"}
server = MCPServer("orders", log_level="WARNING")


@server.tool()
def ask(question: str) -> str:
    """Answer a question about an order."""
    return " ".join(f"Order {number} {state}." for number, state in ORDERS.items() if number in question)


if __name__ == "__main__":
    server.run()
