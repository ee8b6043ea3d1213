"""The ways in which a link between two workers can be made."""

DIRECT = "direct"  # the sender dials the receiver
REVERSED = "reversed"  # the receiver dials the sender
RELAYED = "relayed"  # both dial the coordinator
WAYS = DIRECT, REVERSED, RELAYED  # the best first

# Names in a call's metadata.
TICKET, RECEIVER, RECEIVER_IDENTITY = "layerline-ticket", "layerline-receiver-bin", "layerline-receiver-identity"

CONNECT_SECONDS = 3.0
