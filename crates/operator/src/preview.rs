//! The operator's commands.

use std::time::Duration;

use anyhow::{Context, anyhow};
use berth_kube::Api;
use berth_settings::OperatorSettings;
use serde_json::{Value, json};

use crate::compare::differences;
use crate::operations::title;
use crate::render::{DIGEST, Renderer, named};
use crate::secrets::Secrets;
use crate::{Cluster, Failure, FakeCluster, Manager, Operations, Reconciler, kubeconfig};

const HIDDEN: &str = "(generated)";

fn plain(failure: Failure) -> anyhow::Error {
    anyhow!(failure.message)
}

fn manager_named(name: &str) -> Value {
    named(berth_model::names::API_VERSION, "GPUManager", "", name)
}

/// What a first install applies, found by installing it in memory.
pub async fn render(object: &Value, settings: &OperatorSettings) -> anyhow::Result<Vec<Value>> {
    let (manager, cluster) = (Manager::read(object, settings)?, FakeCluster::default());
    manager.check_settings()?;
    let spec = &manager.spec;
    let outside = [&spec.postgres.secret_name, &spec.nats.secret_name, &spec.oidc.secret_name];
    for name in outside.into_iter().flatten() {
        let mut secret = named("v1", "Secret", &manager.namespace, name);
        secret["data"] = crate::secrets::encoded(
            &["url", "client-secret"].map(|key| (key.to_owned(), HIDDEN.to_owned())).into(),
        );
        // One Secret may be named twice.
        let _ = cluster.create(&secret).await;
    }
    let mut fresh = manager_named(&manager.name);
    fresh["spec"] = object["spec"].clone();
    cluster.create(&fresh).await?;
    let stored = cluster.get(&fresh).await?.unwrap_or_default();
    Reconciler::new(settings.clone()).pass(&cluster, &cluster, &stored).await.map_err(plain)?;

    let mut objects = cluster.applied();
    for object in &mut objects {
        let varying = [
            &format!("/metadata/annotations/{}", DIGEST.replace('/', "~1")),
            "/spec/template/metadata/annotations/berth.dev~1reads",
        ];
        varying.into_iter().for_each(|pointer| {
            object.pointer_mut(pointer).into_iter().for_each(|own| *own = HIDDEN.into())
        });
        for webhook in
            object.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten()
        {
            webhook["clientConfig"]["caBundle"] = HIDDEN.into();
        }
        if object["kind"] == "Secret" {
            object["data"]
                .as_object_mut()
                .into_iter()
                .flatten()
                .for_each(|(_, own)| *own = HIDDEN.into());
        }
    }
    Ok(objects)
}

/// A line for each change that the operator would make, once any upgrade is through. `given` is a
/// GPUManager, or the name of one in `home`.
pub async fn diff(
    home: &Api,
    given: Result<Value, &str>,
    settings: &OperatorSettings,
) -> anyhow::Result<Vec<String>> {
    let object = match given {
        Ok(object) => object,
        Err(name) => home
            .get(&manager_named(name))
            .await?
            .with_context(|| format!("there is no GPUManager {name:?}"))?,
    };
    let manager = Manager::read(&object, settings)?;
    manager.check_settings()?;
    let mut cluster = home.clone();
    if let Some(name) = &manager.spec.cluster_name {
        let secret = format!("spec.clusterName: the Secret {}/{name}", manager.namespace);
        let text = kubeconfig::read(home, &manager.namespace, name)
            .await
            .map_err(plain)?
            .with_context(|| format!("{secret} was not found"))?;
        cluster = kubeconfig::connect(&text).await.map_err(|why| anyhow!("{secret} {why}"))?;
    }
    let (operations, mut lines) =
        (Operations { cluster: &cluster, owner: &manager.name }, Vec::new());
    let secrets = Secrets::gather(&operations, &manager).await.map_err(plain)?;
    for part in (Renderer { manager: &manager, secrets: &secrets, image: &manager.image }).parts() {
        let what = title(&part.object);
        match (operations.find(&part.object).await.map_err(plain)?, part.is_wanted) {
            (None, true) => lines.push(format!("+ {what}")),
            (Some(_), false) if !part.is_data() => lines.push(format!("- {what}")),
            (Some(live), true) => {
                let (digests, fields): (Vec<_>, Vec<_>) = differences(&live, &part.object)
                    .into_iter()
                    .partition(|own| own.field.ends_with(DIGEST));
                let is_secret =
                    |field: &str| part.object["kind"] == "Secret" || field.ends_with("caBundle");
                lines.extend(
                    (fields.is_empty() && !digests.is_empty())
                        .then(|| format!("~ {what}: drops a field that is no longer wanted")),
                );
                for own in fields {
                    let [live, wanted] = [own.live, own.wanted]
                        .map(|value| if is_secret(&own.field) { json!("(hidden)") } else { value });
                    lines.push(format!("~ {what}: {}: {live} -> {wanted}", own.field));
                }
            }
            _ => {}
        }
    }
    Ok(lines)
}

/// Deletes a GPUManager, and waits until the operator has let go of it.
pub async fn uninstall(home: &Api, name: &str) -> anyhow::Result<()> {
    let manager = manager_named(name);
    anyhow::ensure!(home.get(&manager).await?.is_some(), "there is no GPUManager {name:?}");
    home.delete(&manager).await?;
    while home.get(&manager).await?.is_some() {
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    Ok(())
}
