//! What a pod's volumes require of a node, following kube-scheduler's volume plugins.

use berth_model::constraints::{NodeSelectorTerm, Operator, Requirement};
use berth_model::inter_pod::{UnboundClaim, selects};
use berth_model::limits;
use berth_model::quantity::Quantity;
use serde_json::Value;

use super::{PodContext, RelatedObjects};
use crate::constraints::terms_in;
use crate::inter_pod::selector_in;
use crate::json::{items, labels_in, text};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
/// Each label's current name and deprecated name.
const ZONE_LABELS: [[&str; 2]; 2] = [
    ["topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"],
    ["topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"],
];
/// A kind of disk, the field that names the disk, and the driver whose attach limit applies.
const DISKS: [(&str, &str, Option<&str>); 5] = [
    ("gcePersistentDisk", "pdName", Some("pd.csi.storage.gke.io")),
    ("awsElasticBlockStore", "volumeID", Some("ebs.csi.aws.com")),
    ("azureDisk", "diskURI", Some("disk.csi.azure.com")),
    ("iscsi", "iqn", None),
    ("rbd", "image", None),
];

fn bytes(amount: &Value) -> i128 {
    let text = amount.as_str().map_or_else(|| amount.to_string(), str::to_owned);
    text.parse::<Quantity>().map_or(0, Quantity::units)
}

fn requirement(key: &str, operator: Operator, values: Vec<String>) -> Requirement {
    Requirement { key: key.to_owned(), operator, values }
}

/// An empty term matches no node, so "no requirements" is written as an always true requirement.
fn on_labels(on_labels: Vec<Requirement>) -> NodeSelectorTerm {
    let always =
        on_labels.is_empty().then(|| requirement("metadata.name", Operator::Exists, Vec::new()));
    NodeSelectorTerm { on_labels, on_name: always.into_iter().collect() }
}

/// The driver and volume id of a pod's volume, or of a PersistentVolume's spec.
fn attachment(source: &Value) -> Option<(String, String)> {
    let of_csi =
        || Some((source["csi"]["driver"].as_str()?, source["csi"]["volumeHandle"].as_str()?));
    let in_tree = || {
        DISKS.iter().find_map(|(kind, id, driver)| Some(((*driver)?, source[kind][id].as_str()?)))
    };
    of_csi().or_else(in_tree).map(|(driver, id)| (driver.to_owned(), id.to_owned()))
}

/// A volume whose affinity cannot be parsed is reachable from no node.
fn node_affinity(volume: &Value) -> Vec<NodeSelectorTerm> {
    terms_in(&volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"])
        .unwrap_or_else(|_| vec![NodeSelectorTerm::default()])
}

/// A node with no zone or region label counts as being in every zone.
fn zones(volume: &Value) -> impl Iterator<Item = Vec<NodeSelectorTerm>> {
    ZONE_LABELS.iter().filter_map(|keys| {
        let named = keys.iter().find_map(|key| volume["metadata"]["labels"][key].as_str())?;
        let values: Vec<String> = named.split("__").map(str::to_owned).collect();
        let unlabelled = ZONE_LABELS
            .as_flattened()
            .iter()
            .map(|key| requirement(key, Operator::DoesNotExist, Vec::new()));
        let within =
            keys.iter().map(|key| on_labels(vec![requirement(key, Operator::In, values.clone())]));
        Some(within.chain([on_labels(unlabelled.collect())]).collect())
    })
}

impl RelatedObjects {
    /// The names of a pod's PersistentVolumeClaims, which are in the pod's namespace.
    pub fn volume_claims_of(pod: &Value) -> impl Iterator<Item = String> {
        items(&pod["spec"]["volumes"]).iter().filter_map(|volume| {
            let ephemeral_name =
                || format!("{}-{}", text(&pod["metadata"]["name"]), text(&volume["name"]));
            let named = volume["persistentVolumeClaim"]["claimName"].as_str().map(str::to_owned);
            named.or_else(|| volume["ephemeral"].is_object().then(ephemeral_name))
        })
    }

    pub(super) fn add_volumes(&self, pod: &Value, context: &mut PodContext) -> Result<(), String> {
        for volume in items(&pod["spec"]["volumes"]) {
            context.storage.attachments.extend(attachment(volume));
            for (kind, id, _) in DISKS.iter().filter(|(kind, ..)| *kind != "azureDisk") {
                let only_reads =
                    volume[kind]["readOnly"] == true && *kind != "awsElasticBlockStore";
                let name = volume[kind][id]
                    .as_str()
                    .map(|id| format!("{kind}/{}/{id}", text(&volume[kind]["pool"])));
                context.storage.disks.extend(name.map(|name| (name, only_reads)));
            }
        }
        let namespace = text(&pod["metadata"]["namespace"]);
        // A running pod keeps the claims that exist, so one bad claim must not hide the rest.
        let mut result = Ok(());
        for name in Self::volume_claims_of(pod) {
            let added = self.add_volume_claim(namespace, &name, context);
            result = result
                .and(added.map_err(|why| format!("its persistentVolumeClaim {name:?} {why}")));
        }
        result
    }

    fn add_volume_claim(
        &self,
        namespace: &str,
        name: &str,
        context: &mut PodContext,
    ) -> Result<(), String> {
        let claim = self.get("PersistentVolumeClaim", namespace, name).ok_or("was not found")?;
        let spec = &claim["spec"];
        let reference = format!("{namespace}/{name}");
        if items(&spec["accessModes"]).iter().any(|mode| mode == "ReadWriteOncePod") {
            context.storage.exclusive_claims.push(reference.clone());
        }
        let volume_name = text(&spec["volumeName"]);
        if volume_name.is_empty() {
            let class = self
                .class_of(claim)
                .filter(|class| class["volumeBindingMode"] == "WaitForFirstConsumer");
            let class = class.ok_or("is not bound yet")?;
            let driver = text(&class["provisioner"]);
            context.storage.attachments.push((driver.to_owned(), reference.clone()));
            context.storage.unbound.push(self.unbound(reference, claim, class));
        } else {
            let volume = self.get("PersistentVolume", "", volume_name);
            let volume = volume
                .ok_or_else(|| format!("names the volume {volume_name:?}, which was not found"))?;
            context.storage.attachments.extend(attachment(&volume["spec"]));
            context.volumes.extend(
                zones(volume).chain([node_affinity(volume)]).filter(|terms| !terms.is_empty()),
            );
            let is_bound = claim["metadata"]["annotations"]["pv.kubernetes.io/bind-completed"]
                .is_string()
                || claim["status"]["phase"] == "Bound";
            if self.is_on_kubernetes && !is_bound {
                return Err("is not bound yet".into());
            }
        }
        if claim["metadata"]["deletionTimestamp"].is_string() {
            return Err("is being deleted".into());
        }
        Ok(())
    }

    fn class_of(&self, claim: &Value) -> Option<&Value> {
        let is_default = |class: &&Value| {
            class["metadata"]["annotations"]["storageclass.kubernetes.io/is-default-class"]
                == "true"
        };
        match claim["spec"]["storageClassName"].as_str() {
            Some(name) => self.get("StorageClass", "", name),
            // On Kubernetes, the API server would already have filled in the default class.
            None => {
                self.all("StorageClass", None).find(is_default).filter(|_| !self.is_on_kubernetes)
            }
        }
    }

    fn unbound(&self, reference: String, claim: &Value, class: &Value) -> UnboundClaim {
        if let Some(node) = claim["metadata"]["annotations"][SELECTED_NODE].as_str() {
            let on_name = vec![requirement("metadata.name", Operator::In, vec![node.to_owned()])];
            let provision = Some(vec![NodeSelectorTerm { on_labels: Vec::new(), on_name }]);
            return UnboundClaim { claim: reference, volumes: Vec::new(), provision };
        }
        let spec = &claim["spec"];
        let size = bytes(&claim["spec"]["resources"]["requests"]["storage"]);
        let selector = selector_in(&spec["selector"]).unwrap_or_default();
        let mode = |spec: &Value| spec["volumeMode"].as_str().unwrap_or("Filesystem").to_owned();
        let is_prebound = |volume: &&Value| {
            let to = &volume["spec"]["claimRef"];
            let uid = &claim["metadata"]["uid"];
            format!("{}/{}", text(&to["namespace"]), text(&to["name"])) == reference
                && (text(&to["uid"]).is_empty() || to["uid"] == *uid)
        };
        let is_match = |volume: &&Value| {
            let volume_spec = &volume["spec"];
            volume_spec["claimRef"].is_null()
                && volume_spec["storageClassName"] == class["metadata"]["name"]
                && volume["metadata"]["deletionTimestamp"].is_null()
                && volume["status"]["phase"].as_str().is_none_or(|phase| phase == "Available")
                && bytes(&volume_spec["capacity"]["storage"]) >= size
                && mode(volume_spec) == mode(spec)
                && volume_spec["volumeAttributesClassName"] == spec["volumeAttributesClassName"]
                && items(&spec["accessModes"])
                    .iter()
                    .all(|mode| items(&volume_spec["accessModes"]).contains(mode))
                && (selector.is_none()
                    || selects(&selector, &labels_in(&volume["metadata"]["labels"])))
        };
        let prebound = self.all("PersistentVolume", None).find(is_prebound);
        let mut volumes: Vec<&Value> = prebound.map_or_else(
            || self.all("PersistentVolume", None).filter(is_match).collect(),
            |volume| vec![volume],
        );
        volumes.sort_by_cached_key(|volume| bytes(&volume["spec"]["capacity"]["storage"]));
        let named =
            |volume: &&Value| (text(&volume["metadata"]["name"]).to_owned(), node_affinity(volume));
        UnboundClaim {
            volumes: volumes.iter().take(limits::VOLUMES_CONSIDERED).map(named).collect(),
            provision: self.provision(class, size).filter(|_| prebound.is_none()),
            claim: reference,
        }
    }

    /// The nodes for which the class allows a new volume, and its driver reports enough capacity.
    fn provision(&self, class: &Value, size: i128) -> Option<Vec<NodeSelectorTerm>> {
        let driver = class["provisioner"].as_str().filter(|driver| *driver != NO_PROVISIONER)?;
        let allowed = items(&class["allowedTopologies"]).iter().map(|term| {
            let each = items(&term["matchLabelExpressions"]).iter().map(|expression| {
                let values =
                    items(&expression["values"]).iter().map(|value| text(value).to_owned());
                requirement(text(&expression["key"]), Operator::In, values.collect())
            });
            each.collect::<Vec<_>>()
        });
        let mut allowed: Vec<Vec<Requirement>> = allowed.collect();
        if allowed.is_empty() {
            allowed.push(Vec::new());
        }
        if self
            .get("CSIDriver", "", driver)
            .is_some_and(|driver| driver["spec"]["storageCapacity"] == true)
        {
            let large_enough = self.all("CSIStorageCapacity", None).filter(|capacity| {
                let most = Some(&capacity["maximumVolumeSize"])
                    .filter(|size| !size.is_null())
                    .unwrap_or(&capacity["capacity"]);
                capacity["storageClassName"] == class["metadata"]["name"] && bytes(most) >= size
            });
            let topologies =
                large_enough.filter_map(|capacity| selector_in(&capacity["nodeTopology"]).ok()?);
            allowed = topologies
                .flat_map(|topology| {
                    allowed.iter().map(move |term| [&term[..], &topology].concat())
                })
                .collect();
        }
        (!allowed.is_empty()).then(|| allowed.into_iter().map(on_labels).collect())
    }
}
