from mcp.server import MCPServer

server = MCPServer("shop")


@server.tool()
def find(order: int) -> str:
    """Find an order."""
    return f"Order {order} has left."


@server.tool()
def refund(order: int) -> str:
    """Refund an order."""
    return f"Order {order} is refunded."


server.run()
