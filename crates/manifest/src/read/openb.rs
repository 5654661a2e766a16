//! The CSV files of Alibaba's openb trace.

use berth_model::cards::WHOLE_MILLI;
use berth_model::names;
use serde_json::{Value, json};

use super::table::{Header, Row};
use super::{Input, Origin, ReadError, ReadOptions};

const NODE_COLUMNS: [&str; 4] = ["sn", "cpu_milli", "memory_mib", "gpu"];
const POD_COLUMNS: [&str; 5] = ["name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"];
const TIME_COLUMNS: [&str; 2] = ["creation_time", "deletion_time"];
const OTHER_COLUMNS: [&str; 5] = ["model", "gpu_spec", "qos", "pod_phase", "scheduled_time"];

pub fn is_header(columns: &[String]) -> bool {
    let is_known =
        |column: &&String| NODE_COLUMNS.iter().chain(&POD_COLUMNS).any(|known| known == column);
    columns.iter().filter(is_known).count() >= 3
}

pub fn read(
    origin: &Origin,
    header: &Header,
    options: ReadOptions,
    input: &mut Input,
) -> Result<(), ReadError> {
    let lists_nodes = header.has("sn")
        || !(header.has("num_gpu") || header.has("gpu_milli") || header.has("name"));
    check(header, lists_nodes, options).map_err(|cause| header.refuse(origin, cause))?;
    let known = [&NODE_COLUMNS[..], &POD_COLUMNS, &TIME_COLUMNS, &OTHER_COLUMNS].concat();
    input.warnings.extend(header.check_columns(origin, &known)?);
    header.each_row(origin, |origin, row| {
        let object = row
            .check_width()
            .and_then(|()| if lists_nodes { row.node() } else { row.pod(options) });
        match object {
            Ok(object) => input.push(origin, object.to_string()),
            Err(cause) => {
                let (kind, name) =
                    if lists_nodes { ("Node", row.text("sn")) } else { ("Pod", row.text("name")) };
                Err(ReadError { origin, cause: format!("{kind} {name:.80?}: {cause}") })
            }
        }
    })
}

fn check(header: &Header, lists_nodes: bool, options: ReadOptions) -> Result<(), String> {
    let (what, required) =
        if lists_nodes { ("nodes", &NODE_COLUMNS[..]) } else { ("pods", &POD_COLUMNS[..]) };
    if let Some(missing) = required.iter().find(|column| !header.has(column)) {
        return Err(format!(
            "the column {missing} is missing; a list of {what} has {}",
            required.join(", ")
        ));
    }
    if let Some(missing) =
        TIME_COLUMNS.iter().find(|column| options.replay && !lists_nodes && !header.has(column))
    {
        return Err(format!("--replay needs the column {missing}, which this list does not have"));
    }
    Ok(())
}

impl Row<'_> {
    fn cpu_and_memory(&self) -> Result<Value, String> {
        let cpu = self.number("cpu_milli")?;
        let memory = self.number("memory_mib")?;
        Ok(json!({"cpu": format!("{cpu}m"), "memory": format!("{memory}Mi")}))
    }

    fn node(&self) -> Result<Value, String> {
        let mut resources = self.cpu_and_memory()?;
        let gpus = self.number("gpu")?;
        if gpus > 0 {
            resources[names::GPU] = gpus.to_string().into();
        }
        let mut node =
            json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": self.text("sn")}});
        node["status"] = json!({"capacity": resources, "allocatable": resources});
        if !self.text("model").is_empty() {
            node["metadata"]["labels"][names::GPU_PRODUCT_LABEL] = self.text("model").into();
        }
        Ok(node)
    }

    fn pod(&self, options: ReadOptions) -> Result<Value, String> {
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod"});
        pod["metadata"] = json!({"name": self.text("name"), "namespace": names::DEFAULT_NAMESPACE});
        let mut container = json!({"name": "main"});
        container["resources"] = self.pod_resources()?;
        pod["spec"]["containers"] = vec![container].into();

        let models: Vec<&str> =
            self.text("gpu_spec").split('|').map(str::trim).filter(|m| !m.is_empty()).collect();
        if !models.is_empty() {
            let wanted =
                json!({"key": names::GPU_PRODUCT_LABEL, "operator": "In", "values": models});
            pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                json!({"nodeSelectorTerms": [{"matchExpressions": [wanted]}]});
        }
        if options.replay {
            let created = self.number("creation_time")?;
            pod["metadata"]["annotations"][names::SUBMIT_AT] = format!("{created}s").into();
            if !self.text("deletion_time").is_empty() {
                let lived = self.number("deletion_time")?.checked_sub(created);
                let lived = lived.ok_or("deletion_time: is before creation_time")?;
                pod["metadata"]["annotations"][names::DURATION] = format!("{lived}s").into();
            }
        }
        Ok(pod)
    }

    fn pod_resources(&self) -> Result<Value, String> {
        let mut resources = json!({});
        resources["requests"] = self.cpu_and_memory()?;
        let whole = u64::from(WHOLE_MILLI);
        match (self.number("num_gpu")?, self.number("gpu_milli")?) {
            (0, 0) => {}
            (0, milli) => return Err(format!("gpu_milli: is {milli}, but num_gpu is 0")),
            (_, milli) if milli == 0 || milli > whole => {
                return Err(format!("gpu_milli: is {milli}, not 1 to {whole}"));
            }
            (cards, milli) => {
                resources["limits"][names::GPU] = cards.to_string().into();
                if milli < whole {
                    resources["limits"][names::GPU_MILLI] = milli.to_string().into();
                }
            }
        }
        Ok(resources)
    }
}
