"""Live mode's server, without a browser: whom it answers, and how it stops."""

import http.client
import json
import re
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from pathsum import PathsumError
from pathsum.cli.server import PageForm, Session

QUESTION = {"prompt": "1 2", "target": "", "versus": "", "mlp": "carry"}
# The real server and session, except that one prompt is work that never ends.
SERVER = """
import itertools, sys, time
import pathsum.cli
from pathsum.cli.server import Session
from pathsum.progress import track

def answer(session, action, asked, real=Session.answer):
    if asked["prompt"] == "endless":
        print("started", flush=True)
        for _ in track(itertools.count(), "Waiting"):
            time.sleep(0.01)
    return real(session, action, asked)

Session.answer = answer
sys.exit(pathsum.cli.run(["view", sys.argv[1], "1 2 3", "--blank", "0", "--blank", "2", "--serve"]))
"""


class Server:
    def __init__(self, process):
        self.process, self.url = process, urlsplit(process.stdout.readline().strip())

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection(self.url.hostname, self.url.port, timeout=60)
        text = json.dumps(body) if isinstance(body, dict) else body
        path = path.replace("TOKEN", self.url.query)
        connection.request("POST" if body else "GET", path, text, headers)
        return connection

    def reply(self, connection):
        with connection.getresponse() as response:
            found = response.status, response.read().decode()
        connection.close()
        return found

    def ask(self, path, body=None, **headers):
        return self.reply(self.send(path, body, **headers))

    def start_endless_work(self):
        connection = self.send("/explain?TOKEN", QUESTION | {"prompt": "endless"})
        assert self.process.stdout.readline() == "started\n"
        return connection


@pytest.fixture(scope="module")
def server(folder_of):
    """At the end, Ctrl-C during a request must stop it cleanly."""
    command = [sys.executable, "-c", SERVER, folder_of("gpt2")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield (server := Server(process))
            waiting = server.start_endless_work()
            process.send_signal(signal.SIGINT)
            status, text = server.reply(waiting)
            assert (status, "The server has stopped. Start pathsum" in text) == (503, True)
            assert "Traceback" not in process.communicate(timeout=60)[1]
            assert process.returncode == 130
        finally:
            process.kill()


def test_the_server_answers_only_its_own_page(server):
    def status(path, body=None, **headers):
        return server.ask(path, body, **headers)[0]

    assert server.url.hostname == "127.0.0.1"
    assert [status("/?TOKEN"), status("/explain?TOKEN", QUESTION)] == [200, 200]
    assert [status("/"), status("/explain?token=guess", QUESTION)] == [403, 403]
    assert server.ask("/")[1].startswith("<!doctype html>")
    assert status("/?TOKEN", Host="example.test") == 400
    assert status("/explain?TOKEN", "x" * 70_000) == 413
    for body in ("[", {"prompt": 1}, QUESTION | {"blank": 1}, QUESTION | {"contrast": None}):
        assert status("/explain?TOKEN", body) == 400


def test_the_first_question_is_the_command_lines(server):
    assert '"blank":"0, 2"' in server.ask("/?TOKEN")[1]


def test_abandoned_work_stops_and_what_waited_behind_it_never_starts(server):
    running = server.start_endless_work()
    server.send("/explain?TOKEN", QUESTION | {"prompt": "endless"}).close()
    assert server.ask("/?TOKEN")[0] == 200
    running.close()
    assert json.loads(server.ask("/explain?TOKEN", QUESTION)[1])["words"] == ["BOS", '"1"', '"2"']


def test_a_swap_to_a_word_without_its_space_is_refused(gpt2):
    question = PageForm("Hi Mary", "", "", "carry")
    session = Session(gpt2, question, 1, {})
    asked = question._asdict() | {"position": 2, "token": "Anna"}
    with pytest.raises(PathsumError, match='" Anna" far likelier'):
        session.answer("swap", asked)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "1 x", "target": "3"}, 'Prompt: .* "x" must be a token id'),
        ({"target": "99", "versus": "3"}, "Target: 99 is not a token id.* Change it, and press"),
        ({"target": "3", "versus": "99"}, "Versus: 99 is not"),
        ({"target": "3", "contrast": "1 2"}, "Contrast: .* the same tokens"),
        ({"blank": "0, 2-4", "metric": "kl"}, r'Blank: "2-4" is no range.* as 2\.\.4\.$'),
        ({"edit": "L9H9", "blank": "1"}, "Edit: L9H9 does not exist"),
        ({"metric": "kl"}, "Metric: .* Give Contrast or Blank"),
    ],
)
def test_a_message_names_its_field_and_the_next_step(server, fields, message):
    reply = json.loads(server.ask("/explain?TOKEN", QUESTION | fields)[1])
    assert re.match(message, reply["problem"]), reply
    assert reply["field"] == message.partition(":")[0].lower()


def test_a_blank_names_a_number_that_is_no_position_as_a_word(gpt2):
    question = PageForm("In 1945, 2 of 1939-45, at -20", "", "", "carry")
    session = Session(gpt2, PageForm("a", "", "", "carry"), 1, {})
    for blank, words in (
        ("1945", [" 1945"]),
        ("2", [" 1945"]),
        ('" 2"', [" 2"]),
        ("-20", [" -", "20"]),
        ("1939-45", [" 1939", "-", "45"]),
    ):
        case = session._paths(question._replace(blank=blank))._run.case
        assert [case.tokens[j] for j in case.changed] == words


def test_groups_that_do_not_fit_a_later_prompt_are_left_out(tiny_model):
    first = PageForm("1 2 3 4", "", "", "carry")
    session = Session(tiny_model("gpt2"), first, 1, {}, {"late": "L1H0@4, L1H1@4"})
    assert '"name":"late@4"' in session.page
    assert "--groups does not fit" in session.answer("explain", QUESTION)["notes"][-1]
