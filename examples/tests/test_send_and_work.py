import signal

from rig import MIB, Examples, Server


def test_send_prints_the_ids_of_messages_that_survive_a_crash(
    server: Server, examples: Examples
) -> None:
    texts = ["one", "two words", ""]
    ids = examples.run(server.address, "send", "orders", *texts).succeed()
    server.restart()
    kept = [(kept.message.id, kept.message.body.decode()) for kept in server.browse("orders")]
    assert kept == list(zip(ids, texts, strict=True))


def test_a_refusal_ends_the_program_with_its_cause(server: Server, examples: Examples) -> None:
    assert "a queue" in examples.run(server.address, "send", "a queue", "text").fail()
    assert "a service" in examples.run(server.address, "worker", "a service").fail()


def test_a_worker_outlives_a_crash_and_a_stop(server: Server, examples: Examples) -> None:
    server.cli("trigger", "create", "bill", "--source", "orders", "--service", "billing")
    worker = examples.run(server.address, "worker", "billing")

    def handle(text: str) -> None:
        server.send("orders", text.encode())
        worker.until(lambda: text in worker.lines() and server.depth("orders") == 0)

    handle("first")
    for how in signal.SIGKILL, signal.SIGTERM:
        server.stop(how)
        server.start()
        handle(how.name)
    # A crash may repeat a message whose acknowledgement was not synced yet.
    assert list(dict.fromkeys(worker.lines())) == ["first", "SIGKILL", "SIGTERM"]

    server.send("orders", bytes(4 * MIB))
    handle("last")
    assert [letter.body_size for letter in server.browse("dead.trigger.bill")] == [4 * MIB]
