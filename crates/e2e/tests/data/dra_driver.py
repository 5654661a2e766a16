"""A DRA driver's kubelet plugin that prepares nothing, and notes each claim in a file.

dra_driver.py KUBELET_DIR DRIVER NOTES

It publishes no ResourceSlice. It returns no CDI devices, which the lab's containerd lacks.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

here = Path(__file__).resolve().parent
sys.path[:0] = [str(here), str(here.parents[3] / "proto/kubelet")]
pb, services = grpc.protos_and_services("dra_plugin.proto")
watcher, watcher_services = grpc.protos_and_services("plugin_registration.proto")
kubelet_dir, driver, notes = sys.argv[1:]


def succeed(verb: str, request: object) -> object:
    with Path(notes).open("a") as file:
        for claim in request.claims:
            print(verb, claim.name, file=file)
    return pb.Outcomes(claims={claim.uid: pb.Outcome() for claim in request.claims})


class Plugin(services.DRAPluginServicer):
    def NodePrepareResources(self, request: object, context: object) -> object:
        return succeed("prepare", request)

    def NodeUnprepareResources(self, request: object, context: object) -> object:
        return succeed("unprepare", request)


class Registration(watcher_services.RegistrationServicer):
    def GetInfo(self, request: object, context: object) -> object:
        return watcher.PluginInfo(
            type="DRAPlugin", name=driver, supported_versions=["v1.DRAPlugin"]
        )

    def NotifyRegistrationStatus(self, request: object, context: object) -> object:
        return watcher.RegistrationStatusResponse()


server = grpc.server(ThreadPoolExecutor(4))
services.add_DRAPluginServicer_to_server(Plugin(), server)
watcher_services.add_RegistrationServicer_to_server(Registration(), server)
server.add_insecure_port(f"unix:{kubelet_dir}/plugins_registry/{driver}.sock")
server.start()
server.wait_for_termination()
