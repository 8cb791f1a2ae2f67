"""What crosses the socket between the front end and the worker."""

import asyncio

import pytest

from pipit_server.engine.decoder.messages import Grammar, Request
from pipit_server.supervisor.worker_process import WorkerProcess
from pipit_server.worker.messages import HEADER, AddRequest


@pytest.mark.parametrize(("is_whole", "status"), [(True, 1), (False, 0)])
def test_a_command_that_cannot_be_read_is_a_failure_unless_the_link_ended(is_whole, status, capfd):
    async def send_garbage():
        worker = await WorkerProcess.start("cpu", 1, "text")
        worker._transport.write(HEADER.pack(7 if is_whole else 8) + b"garbage")
        worker._transport.close()
        return await worker.wait()

    assert asyncio.run(send_garbage()) == status
    assert ("could not read a command" in capfd.readouterr().err) == is_whole


def test_the_grammar_of_many_prompts_is_sent_once():
    grammar = Grammar("regex", "a" * 250_000)

    async def bytes_waiting():
        worker = await WorkerProcess.start("cpu", 1, "text")
        for number in range(1024):
            worker.send(AddRequest(0, Request(number, [1], 1, grammar=grammar)))
        await asyncio.sleep(0)
        waiting = worker._transport.get_write_buffer_size()
        await worker.kill()
        return waiting

    assert asyncio.run(bytes_waiting()) < 2 * len(grammar.source)
