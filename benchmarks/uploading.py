"""What a checkpoint of 384 MB costs in a bucket, against a disk and against obstore alone."""

import argparse
import os
import time

import obstore
from measure import Row, interleave, millis, ratios, table
from s3 import bucket_on
from saving import PeakMemory, stepped, timed

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.checkpoints.saver import saver_of


def second_save(parts, out_dir):
    """Return the time that a save holds the loop, the time until it is stored, and its memory."""
    manager = ppx.ExtensionsManager(*parts, 9, iters_per_epoch=1, out_dir=out_dir)
    manager.extend(ext.Checkpoint(keep=None))
    with manager:
        for _ in range(2):
            with PeakMemory() as memory:
                with manager.run_iteration():
                    start = time.thread_time()
                held = time.thread_time() - start
                stored = timed(saver_of(manager).wait)[0]
    return held, stored, memory.growth


def rows(rounds, port=None):
    with bucket_on(port) as (_, client, bucket):
        parts, url = stepped(), f"s3://{bucket}"
        store = obstore.store.from_url(url, client_options={"allow_http": True})
        second_save(parts, f"{url}/first")
        content = bytes(store.get("first/checkpoints/iter_1.pt").bytes())

        def emptied(result):
            for item in client.list_objects_v2(Bucket=bucket).get("Contents", []):
                client.delete_object(Bucket=bucket, Key=item["Key"])
            return result

        contenders = {
            "bucket": lambda folder: emptied(
                second_save(parts, f"{url}/{os.path.basename(folder)}")
            ),
            "disk": lambda folder: second_save(parts, folder),
            "obstore": lambda _: emptied(timed(lambda: store.put("plain", content))[0]),
        }
        results = interleave(contenders, rounds)
    held, stored, memory = zip(*results["bucket"], strict=True)
    on_disk, plain = [result[0] for result in results["disk"]], results["obstore"]
    detail = f"{millis(held)} and {millis(on_disk)}"
    yield Row("Loop held by 384 MB: to a bucket / to a disk", ratios(held, on_disk), detail)
    detail = f"{millis(stored)} and {millis(plain)}"
    work = "From then until it is in the bucket / obstore's put of the same bytes"
    yield Row(work, ratios(stored, plain), detail, at_most=1.3)
    work = "Extra memory of the upload / the file's size"
    yield Row(work, [max(memory) / len(content)], f"at most {max(memory) / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, help="of a server on 127.0.0.1; by default moto's")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(table(rows(args.rounds, args.port)))
