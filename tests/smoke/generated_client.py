"""Sends events and writes a record with the client that generated_client.sh has made."""

import os

from throughline_client import AuthenticatedClient
from throughline_client.api.events import list_events, send_events
from throughline_client.api.records import get_record, put_record
from throughline_client.models import NewEvent, NewEventPayload

client = AuthenticatedClient(
    os.environ["THROUGHLINE_URL"], token=os.environ["API_KEY"], httpx_args={"trust_env": False}
)
payload = NewEventPayload.from_dict({"action": "login", "userId": "u-7"})
event = NewEvent(source="shop", type_="app", payload=payload)

for _ in range(2):
    receipt = send_events.sync(client=client, body=event, wait=True, idempotency_key="first")
    assert receipt.seq == 1, receipt
receipt = send_events.sync(client=client, body=[event, event], wait=True)
assert receipt.seqs == [2, 3], receipt
page = list_events.sync(client=client, after=1, subject=["u-7"])
assert [entry.raw.payload["action"] for entry in page.data] == ["login", "login"], page

record = put_record.sync("order", "a/b", client=client, body={"quantity": 2}, if_none_match="*")
assert (record.id, record.seq) == ("a/b", 4), record
stale = put_record.sync("order", "a/b", client=client, body={"quantity": 3}, if_match='"1"')
assert stale.status == 412, stale
assert get_record.sync("order", "a/b", client=client).value == {"quantity": 2}
