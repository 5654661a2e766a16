//! The pages that need a Kubernetes, with Berth outside it.

use serde_json::json;

use crate::kubernetes::foreign::crd;
use crate::support::assert_mentions;
use crate::support::kube::{Kube, berth_pod, fake_node};
use crate::support::objects::*;
use crate::support::reader::{Reader, blocks, filled};
use crate::support::tools::free_port;

#[test]
fn trying_it_with_its_webhook_and_moving_from_kueue() {
    let Some(kube) = Kube::start("") else { return };
    let reader = Reader::of(&kube);
    let [trial, webhook] = blocks("docs/kubernetes.md");
    kube.create(&[fake_node("n", "gpu: 2"), berth_pod("train-0", "gpu: 4")]);
    reader.follow(&trial);
    kube.until_described("pod train-0", &["nvidia.com/gpu", "FailedScheduling"]);

    reader.follow("berth down");
    reader.follow(&filled(&webhook, &[("10.0.0.5:7443", &format!("127.0.0.1:{}", free_port()))]));
    kube.until_webhook_answers();

    let kueue = |kind| crd("kueue.x-k8s.io", "v1beta1", kind);
    let cluster_wide = |kind| kueue(kind).spec("scope: Cluster");
    kube.create(&[
        cluster_wide("ClusterQueue"),
        cluster_wide("ResourceFlavor"),
        cluster_wide("Cohort"),
        cluster_wide("Topology")
            .spec("names: {plural: topologies}")
            .with(json!({"metadata": {"name": "topologies.kueue.x-k8s.io"}})),
        kueue("LocalQueue"),
    ]);
    kube.kubectl("wait --for condition=Established crd --all").ok();
    let of_kueue = |kind, name| object("kueue.x-k8s.io/v1beta1", kind, name);
    kube.create(&[
        of_kueue("ResourceFlavor", "any"),
        of_kueue("LocalQueue", "team").spec("clusterQueue: research"),
        of_kueue("ClusterQueue", "research").spec(
            "namespaceSelector: {}, resourceGroups: [{coveredResources: [nvidia.com/gpu],
             flavors: [{name: any, resources: [{name: nvidia.com/gpu, nominalQuota: 2}]}]}]",
        ),
    ]);
    let [moving] = blocks("docs/moving.md");
    assert_mentions(&reader.follow(&moving), &["research created"]);
    let guaranteed = &kube.get("queues.berth.dev research")["spec"]["guaranteed"];
    assert_eq!(guaranteed, &json!({"nvidia.com/gpu": "2"}));
}
