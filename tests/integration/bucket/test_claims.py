"""A sender only claims its payload's digest. A false claim gets it nothing of anyone else's."""

import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import moorage
from moorage_protocol.errors import PayloadError
from moorage_protocol.ids import new_id
from moorage_protocol.limits import MIB
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.payload_store import SALT, pieces_of, ref_of_pieces
from moorage_protocol.transport.endpoint import Endpoint
from moorage_protocol.transport.transfer_client import TransferClient
from moorage_protocol.transport.transfer_line import Line
from moorage_protocol.wire.transfer_messages import Finish, Put, SignPart
from tests.support.processes import until

pytestmark = pytest.mark.bucket
PIECES, SIZE = pieces_of([b"private" * MIB], bytes(SALT))
REF, WHOLE = ref_of_pieces(PIECES, SIZE), b"".join(PIECES)
FALSE = [bytes(SIZE)]


def endpoint(hosts, tenant):
    return Endpoint.of(hosts.root / tenant, str(hosts.key(tenant, tenant=tenant)))


def fetched(transfers):
    pieces = []
    return b"".join(pieces) if transfers.fetch(REF, "", pieces.append) else None


def test_a_digest_that_is_there_must_be_proved(start_hosts, place):
    hosts = start_hosts()
    ann, bob = (TransferClient(endpoint(hosts, name)) for name in ("ann", "bob"))
    ann.send(REF, PIECES)
    assert not bob.touch(REF)
    with pytest.raises(PayloadError, match="does not match its digest"):
        bob.send(REF, FALSE)
    assert (fetched(ann), fetched(bob)) == (WHOLE, None)
    bob.send(REF, PIECES)
    assert fetched(bob) == WHOLE
    until(lambda: len(place.names()) == 1)


def test_a_false_claim_that_came_first_is_replaced(start_hosts):
    hosts = start_hosts()
    ann, bob = (TransferClient(endpoint(hosts, name)) for name in ("ann", "bob"))
    bob.send(REF, FALSE)
    ann.send(REF, PIECES)
    assert (fetched(ann), fetched(bob)) == (WHOLE, None)


def test_a_job_that_holds_a_false_claim_is_never_given_the_true_payload(start_hosts):
    hosts = start_hosts()
    ann, bob = (TransferClient(endpoint(hosts, name)) for name in ("ann", "bob"))
    bob.send(REF, FALSE)
    job = hosts.client("bob").options(wait=True).submit(len, moorage.ObjectRef(REF))
    assert job.accepted()
    with pytest.raises(PayloadError, match="a damaged copy"):
        ann.send(REF, PIECES)
    hosts.remote_worker("far")
    with pytest.raises(moorage.JobFailed, match="its digest has changed"):
        job.result()
    hosts.owner.erase([job.id])
    ann.send(REF, PIECES)
    assert (fetched(ann), fetched(bob)) == (WHOLE, None)


@pytest.mark.parametrize("is_owner", [False, True])
def test_an_admin_does_not_take_a_claim_for_its_own_payload(start_hosts, is_owner):
    hosts = start_hosts()
    key = "" if is_owner else str(hosts.key("root", "admin"))
    admin = TransferClient(Endpoint.of(hosts.dir if is_owner else hosts.root / "root", key))
    bob = TransferClient(endpoint(hosts, "bob"))
    bob.send(REF, FALSE)
    assert not admin.touch(REF)
    admin.send(REF, PIECES)
    assert (fetched(admin), fetched(bob)) == (WHOLE, None)

    pieces, size = pieces_of([b"true" * MIB], bytes(SALT))
    bob.send(true := ref_of_pieces(pieces, size), pieces)
    assert admin.touch(true)


def test_an_upload_that_begins_again_counts_once_against_the_quota(start_hosts):
    hosts = start_hosts()
    hosts.owner.set_tenant("ann", storage=3 * SIZE // 2)
    line, upload = Line(endpoint(hosts, "ann"), bool, bool), new_id()
    assert all(line.ask(Put(REF, upload)).upload for _ in range(3))
    with pytest.raises(PayloadError, match="would pass its quota"):
        line.ask(Put(Ref("0" * 64, SIZE), new_id()))


def status_of_put(url, data):
    request = urllib.request.Request(url, data, {"Content-Type": "application/octet-stream"})
    request.method = "PUT"
    try:
        return urllib.request.urlopen(request).headers["ETag"]
    except urllib.error.HTTPError as error:
        return error.code


def test_a_signed_url_serves_one_part_of_one_upload(start_hosts):
    hosts = start_hosts()
    ann, bob = (Line(endpoint(hosts, name), bool, bool) for name in ("ann", "bob"))
    upload = ann.ask(Put(REF, new_id())).upload
    url = ann.ask(SignPart(REF, upload, 0)).url
    with pytest.raises(PayloadError, match="has no part 1"):
        ann.ask(SignPart(REF, upload, 1))
    assert status_of_put(url, b"another size") == 403
    tag = status_of_put(url, WHOLE)
    assert ann.ask(Finish(REF, upload, (tag,))).status == "done"
    assert ann.ask(Finish(REF, upload, (tag,))).status == "done"
    assert bob.ask(Finish(REF, upload, (tag,))).status == "missing"
    assert fetched(TransferClient(endpoint(hosts, "bob"))) is None
    assert fetched(TransferClient(endpoint(hosts, "ann"))) == WHOLE


def test_an_erasure_drops_the_uploads_that_do_not_go_on(start_hosts, place):
    hosts = start_hosts("--lease", "5s")
    hosts.client("ann", tenant="ann").put(bytes(MIB))
    dead, live = (Line(endpoint(hosts, name), bool, bool) for name in ("ann", "bob"))
    uploads = [line.ask(Put(REF, new_id())).upload for line in (dead, live)]
    status_of_put(dead.ask(SignPart(REF, uploads[0], 0)).url, WHOLE)
    place.put(f"{place.prefix}/payloads/{REF.digest}-{new_id()}", WHOLE)  # Finished before a crash.
    with ThreadPoolExecutor() as pool:
        erasing = pool.submit(hosts.owner.erase, tenant="ann")
        while not wait([erasing], 0.2).done:
            live.ask(SignPart(REF, uploads[1], 0))
    erasing.result()
    assert [each["UploadId"] for each in place.unfinished()] == [uploads[1].id]
    assert not place.names()


def test_interrupted_uploads_are_cleaned_up(start_hosts, place):
    hosts = start_hosts("--lease", "1s")
    kept = hosts.client("ann").put(bytes(MIB))
    line = Line(endpoint(hosts, "ann"), bool, bool)
    upload = line.ask(Put(REF, new_id())).upload
    status_of_put(line.ask(SignPart(REF, upload, 0)).url, WHOLE)
    unlisted = f"{place.prefix}/payloads/{REF.digest}-{new_id()}"
    foreign = f"{place.prefix}/payloads/notes.txt"
    for key in (unlisted, foreign):
        place.put(key, b"left")
    assert len(place.unfinished()) == 1
    hosts.kill(hosts.active)
    hosts.restart()
    until(lambda: not place.unfinished())
    assert set(place.names()) == {foreign, unlisted, place.key_of(kept.target())}
