"""A device plugin on grpcio, for tests. It misbehaves as told, and notes each call in a file.

Run it from proto/kubelet: plugin.py DIR RESOURCE MODE NOTES [MOUNTED]
"""

import itertools
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

sys.path.insert(0, os.getcwd())
pb, services = grpc.protos_and_services("device_plugin.proto")
watcher, watcher_services = grpc.protos_and_services("plugin_registration.proto")
directory, resource, mode, notes, *mounted = sys.argv[1:]
forever = threading.Event()


def note(text: str) -> None:
    with Path(notes).open("a") as file:
        print(text, file=file)


class Plugin(services.DevicePluginServicer):
    def GetDevicePluginOptions(self, request: object, context: object) -> object:
        return pb.DevicePluginOptions(
            pre_start_required=True, get_preferred_allocation_available=True
        )

    def ListAndWatch(self, request: object, context: object) -> Iterator[object]:
        count = 50_000 if mode == "too-many" else 4
        devices = [pb.Device(ID=f"d{n}", health="Healthy") for n in range(count)]
        yield pb.ListAndWatchResponse(devices=devices)
        if mode == "flood":
            for health in itertools.islice(itertools.cycle(["Healthy", "?"]), 10**6):
                devices[0].health = health
                yield pb.ListAndWatchResponse(devices=devices)
        forever.wait()

    def GetPreferredAllocation(self, request: object, context: object) -> object:
        asked = request.container_requests[0]
        highest = sorted(asked.available_deviceIDs)[-asked.allocation_size :]
        answer = pb.ContainerPreferredAllocationResponse(deviceIDs=highest)
        return pb.PreferredAllocationResponse(container_responses=[answer])

    def Allocate(self, request: object, context: object) -> object:
        ids = ",".join(request.container_requests[0].devices_ids)
        note(f"Allocate {ids}")
        if mode == "hang":
            forever.wait()
        if mode == "crash":
            os._exit(1)
        if mode == "empty":
            return pb.AllocateResponse()
        answer = pb.ContainerAllocateResponse(envs={"GIVEN": ids})
        if mode == "nonsense":
            answer.envs["A=B"] = "\0"
        for path in mounted:
            answer.mounts.add(container_path="/given", host_path=path, read_only=True)
            answer.devices.add(container_path="/dev/given", host_path="/dev/zero", permissions="r")
        return pb.AllocateResponse(container_responses=[answer])

    def PreStartContainer(self, request: object, context: grpc.ServicerContext) -> object:
        note(f"PreStartContainer {','.join(request.devices_ids)}")
        if mode == "not-ready":
            context.abort(grpc.StatusCode.INTERNAL, "the device is not ready")
        return pb.PreStartContainerResponse()


class Watched(watcher_services.RegistrationServicer):
    def GetInfo(self, request: object, context: object) -> object:
        return watcher.PluginInfo(
            type="DevicePlugin", name=resource, supported_versions=["v1beta1"]
        )

    def NotifyRegistrationStatus(self, request: object, context: object) -> object:
        note(f"Notified {request.plugin_registered} {request.error}".strip())
        return watcher.RegistrationStatusResponse()


server = grpc.server(ThreadPoolExecutor(8))
services.add_DevicePluginServicer_to_server(Plugin(), server)
watcher_services.add_RegistrationServicer_to_server(Watched(), server)
endpoint = f"{os.getpid()}.sock"
server.add_insecure_port(f"unix:{directory}/{endpoint}")
server.start()
if mode != "watched":
    channel = grpc.insecure_channel(f"unix:{directory}/kubelet.sock")
    services.RegistrationStub(channel).Register(
        pb.RegisterRequest(version="v1beta1", endpoint=endpoint, resource_name=resource)
    )
    note("Registered")
forever.wait()
