//! What a pod's volumes ask of its node, as kube-scheduler's volume plugins judge it.

use berth_model::constraints::{Operator, Requirement, NodeSelectorTerm};
use berth_model::inter_pod::{UnboundClaim, selects};
use berth_model::quantity::Quantity;
use berth_model::limits;
use serde_json::Value;

use super::{Around, Surroundings, items, text};
use crate::conventions::labels_in;
use crate::decode::{selector_in, terms_in};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
/// Each under its present name and its former one.
const ZONE_LABELS: [[&str; 2]; 2] = [
    ["topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"],
    ["topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"],
];
/// A kind of disk, the field that names one, and the driver whose limit counts it.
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

/// An empty term matches no node, so one with no requirements is written as one that always holds.
fn on_labels(on_labels: Vec<Requirement>) -> NodeSelectorTerm {
    let always =
        on_labels.is_empty().then(|| requirement("metadata.name", Operator::Exists, Vec::new()));
    NodeSelectorTerm { on_labels, on_name: always.into_iter().collect() }
}

/// For a volume of a pod, or the spec of a PersistentVolume.
fn attachment(source: &Value) -> Option<(String, String)> {
    let of_csi =
        || Some((source["csi"]["driver"].as_str()?, source["csi"]["volumeHandle"].as_str()?));
    let in_tree = || {
        DISKS.iter().find_map(|(kind, id, driver)| Some(((*driver)?, source[kind][id].as_str()?)))
    };
    of_csi().or_else(in_tree).map(|(driver, id)| (driver.to_owned(), id.to_owned()))
}

/// One that cannot be read is reached from nowhere.
fn reach(volume: &Value) -> Vec<NodeSelectorTerm> {
    terms_in(&volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"])
        .unwrap_or_else(|_| vec![NodeSelectorTerm::default()])
}

/// A node with no such label at all is in every zone.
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

impl Surroundings {
    /// Their names, in the pod's namespace.
    pub fn claims_of(pod: &Value) -> impl Iterator<Item = String> {
        items(&pod["spec"]["volumes"]).iter().filter_map(|volume| {
            let made_for_it =
                || format!("{}-{}", text(&pod["metadata"]["name"]), text(&volume["name"]));
            let named = volume["persistentVolumeClaim"]["claimName"].as_str().map(str::to_owned);
            named.or_else(|| volume["ephemeral"].is_object().then(made_for_it))
        })
    }

    pub(super) fn add_volumes(&self, pod: &Value, around: &mut Around) -> Result<(), String> {
        for volume in items(&pod["spec"]["volumes"]) {
            around.storage.attachments.extend(attachment(volume));
            for (kind, id, _) in DISKS.iter().filter(|(kind, ..)| *kind != "azureDisk") {
                let only_reads =
                    volume[kind]["readOnly"] == true && *kind != "awsElasticBlockStore";
                let name = volume[kind][id]
                    .as_str()
                    .map(|id| format!("{kind}/{}/{id}", text(&volume[kind]["pool"])));
                around.storage.disks.extend(name.map(|name| (name, only_reads)));
            }
        }
        let namespace = text(&pod["metadata"]["namespace"]);
        // All are looked at, since a pod that runs keeps those that are there.
        let added: Vec<_> = Self::claims_of(pod)
            .map(|name| {
                self.add_claim(namespace, &name, around)
                    .map_err(|why| format!("its persistentVolumeClaim {name:?} {why}"))
            })
            .collect();
        added.into_iter().collect()
    }

    fn add_claim(&self, namespace: &str, name: &str, around: &mut Around) -> Result<(), String> {
        let claim = self.get("PersistentVolumeClaim", namespace, name).ok_or("was not found")?;
        let (spec, reference) = (&claim["spec"], format!("{namespace}/{name}"));
        if items(&spec["accessModes"]).iter().any(|mode| mode == "ReadWriteOncePod") {
            around.storage.exclusive_claims.push(reference.clone());
        }
        let volume_name = text(&spec["volumeName"]);
        if volume_name.is_empty() {
            let class = self
                .class_of(claim)
                .filter(|own| own["volumeBindingMode"] == "WaitForFirstConsumer");
            let class = class.ok_or("is not bound yet")?;
            let driver = text(&class["provisioner"]);
            around.storage.attachments.push((driver.to_owned(), reference.clone()));
            around.storage.unbound.push(self.unbound(reference, claim, class));
        } else {
            let volume = self.get("PersistentVolume", "", volume_name);
            let volume = volume
                .ok_or_else(|| format!("names the volume {volume_name:?}, which was not found"))?;
            around.storage.attachments.extend(attachment(&volume["spec"]));
            around
                .volumes
                .extend(zones(volume).chain([reach(volume)]).filter(|terms| !terms.is_empty()));
            let is_settled = claim["metadata"]["annotations"]["pv.kubernetes.io/bind-completed"]
                .is_string()
                || claim["status"]["phase"] == "Bound";
            if self.is_on_kubernetes && !is_settled {
                return Err("is not bound yet".into());
            }
        }
        match claim["metadata"]["deletionTimestamp"].is_string() {
            true => Err("is being deleted".into()),
            false => Ok(()),
        }
    }

    fn class_of(&self, claim: &Value) -> Option<&Value> {
        let is_default = |class: &&Value| {
            class["metadata"]["annotations"]["storageclass.kubernetes.io/is-default-class"]
                == "true"
        };
        match claim["spec"]["storageClassName"].as_str() {
            Some(name) => self.get("StorageClass", "", name),
            // An API server would have written the default one in.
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
        let (spec, size) =
            (&claim["spec"], bytes(&claim["spec"]["resources"]["requests"]["storage"]));
        let selector = selector_in(&spec["selector"]).unwrap_or_default();
        let mode = |spec: &Value| spec["volumeMode"].as_str().unwrap_or("Filesystem").to_owned();
        let is_promised = |volume: &&Value| {
            let (to, uid) = (&volume["spec"]["claimRef"], &claim["metadata"]["uid"]);
            format!("{}/{}", text(&to["namespace"]), text(&to["name"])) == reference
                && (text(&to["uid"]).is_empty() || to["uid"] == *uid)
        };
        let would_do = |volume: &&Value| {
            let own = &volume["spec"];
            own["claimRef"].is_null()
                && own["storageClassName"] == class["metadata"]["name"]
                && volume["metadata"]["deletionTimestamp"].is_null()
                && volume["status"]["phase"].as_str().is_none_or(|phase| phase == "Available")
                && bytes(&own["capacity"]["storage"]) >= size
                && mode(own) == mode(spec)
                && own["volumeAttributesClassName"] == spec["volumeAttributesClassName"]
                && items(&spec["accessModes"])
                    .iter()
                    .all(|mode| items(&own["accessModes"]).contains(mode))
                && (selector.is_none()
                    || selects(&selector, &labels_in(&volume["metadata"]["labels"])))
        };
        let promised = self.all("PersistentVolume", None).find(is_promised);
        let mut volumes: Vec<&Value> = promised.map_or_else(
            || self.all("PersistentVolume", None).filter(would_do).collect(),
            |own| vec![own],
        );
        volumes.sort_by_cached_key(|volume| bytes(&volume["spec"]["capacity"]["storage"]));
        let named = |volume: &&Value| (text(&volume["metadata"]["name"]).to_owned(), reach(volume));
        UnboundClaim {
            volumes: volumes.iter().take(limits::VOLUMES_CONSIDERED).map(named).collect(),
            provision: self.provision(class, size).filter(|_| promised.is_none()),
            claim: reference,
        }
    }

    /// Where the class may make a volume, and where its driver says that it has room for one.
    fn provision(&self, class: &Value, size: i128) -> Option<Vec<NodeSelectorTerm>> {
        let driver = class["provisioner"].as_str().filter(|own| *own != NO_PROVISIONER)?;
        let allowed = items(&class["allowedTopologies"]).iter().map(|term| {
            let each = items(&term["matchLabelExpressions"]).iter().map(|own| {
                let values = items(&own["values"]).iter().map(|value| text(value).to_owned());
                requirement(text(&own["key"]), Operator::In, values.collect())
            });
            each.collect::<Vec<_>>()
        });
        let mut allowed: Vec<Vec<Requirement>> = allowed.collect();
        allowed.extend(allowed.is_empty().then(Vec::new));
        if self
            .get("CSIDriver", "", driver)
            .is_some_and(|own| own["spec"]["storageCapacity"] == true)
        {
            let roomy = self.all("CSIStorageCapacity", None).filter(|own| {
                let most = Some(&own["maximumVolumeSize"])
                    .filter(|own| !own.is_null())
                    .unwrap_or(&own["capacity"]);
                own["storageClassName"] == class["metadata"]["name"] && bytes(most) >= size
            });
            let places = roomy.filter_map(|own| selector_in(&own["nodeTopology"]).ok()?);
            allowed = places
                .flat_map(|place| allowed.iter().map(move |own| [&own[..], &place].concat()))
                .collect();
        }
        (!allowed.is_empty()).then(|| allowed.into_iter().map(on_labels).collect())
    }
}
