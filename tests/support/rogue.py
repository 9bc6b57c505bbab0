"""A coordinator that asks a real node for whatever a test likes."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import grpc

from neurofed_common.files import state_folder
from neurofed_common.identity import Identity, Role, certificate_pem
from neurofed_common.steps import step_id
from neurofed_common.transfer import chunks
from neurofed_common.v1 import node_pb2 as pb
from neurofed_common.v1.node_pb2_grpc import NodeServiceServicer, add_NodeServiceServicer_to_server
from neurofed_common.v1.task_pb2 import Failure, Task
from neurofed_coordinator.authority import Authority
from neurofed_node.server import STATE_FORMAT
from support.datasets import plan

DAY = timedelta(days=1)
SCALES = [{"mean": 50, "sd": 15, "offset": 50, "factor": 15}]


class Rogue(NodeServiceServicer):
    def __init__(self, folder):
        """The site "a" is enrolled, with its state in `folder`."""
        self.authority, self.orders, self.answers = Authority.create(folder / "ca.pem"), queue.Queue(), queue.Queue()
        self.model, self.runs, self.downloads = None, 0, 0
        key, certificate = self.authority.server_pair(DAY)
        pair = key.encode(), certificate_pem(certificate).encode()
        tls = grpc.ssl_server_credentials([pair], certificate_pem(self.authority.certificate).encode(), True)
        self.server = grpc.server(ThreadPoolExecutor(4))
        add_NodeServiceServicer_to_server(self, self.server)
        address = f"127.0.0.1:{self.server.add_secure_port('127.0.0.1:0', tls)}"
        self.server.start()
        with state_folder(folder / "state", "node", STATE_FORMAT):
            self.authority.credential(Identity("a", Role.SITE), address, DAY).save(folder / "state/credential.json")

    def Attend(self, requests, context):
        yield from iter(self.orders.get, None)

    def Download(self, request, context):
        self.downloads += 1
        yield from (pb.DownloadResponse(chunk=chunk) for _, chunk in chunks(self.model.payload, request.offset))

    def Deliver(self, request, context):
        self.answers.put(request)
        return pb.DeliverResponse(receipt={"verdict": pb.VERDICT_ACCEPTED})

    def stop(self):
        self.orders.put(None)
        self.server.stop(None)

    def begin(self, submitter="ada", attachments=(), **keys):
        """A new run. Returns what became of its cohort."""
        self.runs += 1
        recipe = json.dumps(plan(**{"model": "ridge", "sites": ["a"]} | keys))
        self.terms = {"plan": recipe, "submitter": submitter, "attachments": attachments}
        return self.ask(prepare={})

    def ask(self, model=None, manifest=None, given_id=None, **task):
        """ "done", or the name of the failure. The whole answer is kept in `answer`."""
        self.model, run, task = model, f"run-{self.runs}", Task(**{"scales": SCALES} | task)
        manifest = manifest or (model and model.manifest)
        step = given_id or step_id(run, task, manifest.digest if manifest else "")
        assignment = pb.Assignment(step_id=step, task=task, model=manifest, **self.terms)
        self.orders.put(pb.AttendResponse(run_id=run, assignment=assignment))
        self.answer = self.answers.get(timeout=120)
        code = self.answer.result.failure
        return Failure.Name(code).removeprefix("FAILURE_").lower() if code else "done"
