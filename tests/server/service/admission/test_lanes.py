import asyncio
import threading

from pipit_server.service.admission.lanes import Lane


def test_callers_take_turns_and_abandoned_work_never_begins():
    async def scenario():
        lane, gate, done = Lane("test", threads=1, per_caller=2), threading.Event(), []

        def job(name):
            return asyncio.create_task(lane.run(name[0], lambda: gate.wait() and done.append(name)))

        jobs = {name: job(name) for name in ("a1", "a2", "a3", "a4", "a5", "b1", "b2")}
        await asyncio.sleep(0)
        for name in ("a4", "b2"):  # one waits for its turn, and one for a thread
            jobs[name].cancel()
        await asyncio.sleep(0)
        gate.set()
        await asyncio.wait(jobs.values())
        return done

    assert asyncio.run(scenario()) == ["a1", "a2", "b1", "a3", "a5"]
