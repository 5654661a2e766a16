//! The operator's commands.

use std::time::Duration;

use anyhow::{Context, anyhow};
use berth_kube::Api;
use berth_settings::OperatorSettings;
use serde_json::{Value, json};

use crate::compare::{Difference, differences};
use crate::names::{CONFIG_DIGEST_ANNOTATION, DIGEST_ANNOTATION};
use crate::object::{reference, title};
use crate::render::Renderer;
use crate::secrets::{Secrets, TLS_KEYS, encode_data};
use crate::{
    BoxFuture, Cluster, Failure, FakeCluster, GpuManager, Operations, Reconciler, kubeconfig,
};

const HIDDEN: &str = "(generated)";

fn to_anyhow(failure: Failure) -> anyhow::Error {
    anyhow!(failure.message)
}

fn gpu_manager_reference(name: &str) -> Value {
    reference(berth_model::names::API_VERSION, "GPUManager", "", name)
}

/// What a first install applies, found by installing into a cluster in memory.
pub fn render<'a>(
    gpu_manager_json: &'a Value,
    settings: &'a OperatorSettings,
) -> BoxFuture<'a, anyhow::Result<Vec<Value>>> {
    Box::pin(async move {
        let manager = GpuManager::read(gpu_manager_json, settings)?;
        let cluster = FakeCluster::default();
        manager.check()?;
        let spec = &manager.spec;
        let external = [
            &spec.postgres.secret_name,
            &spec.nats.secret_name,
            &spec.oidc.secret_name,
            &spec.notices.secret_name,
        ];
        let external = external.map(|name| (name, &["url", "client-secret"][..]));
        for (name, keys) in external.into_iter().chain([(&spec.tls.secret_name, &TLS_KEYS[..])]) {
            let Some(name) = name else { continue };
            let secret = reference("v1", "Secret", &manager.namespace, name);
            let data = keys.iter().map(|key| (key.to_string(), HIDDEN.to_owned()));
            // One Secret may be named twice.
            let _ = cluster.create(&secret).await;
            cluster.merge(&secret, json!({"data": encode_data(&data.collect())})).await?;
        }
        let mut fresh = gpu_manager_reference(&manager.name);
        fresh["spec"] = gpu_manager_json["spec"].clone();
        cluster.create(&fresh).await?;
        let stored = cluster.get(&fresh).await?.unwrap_or_default();
        Reconciler::new(settings.clone())
            .reconcile(&cluster, &cluster, &stored)
            .await
            .map_err(to_anyhow)?;

        let mut objects = cluster.applied();
        for object in &mut objects {
            hide_generated_values(object);
        }
        Ok(objects)
    })
}

/// Hides the values that differ in each install: secrets, and the digests that cover secrets.
fn hide_generated_values(object: &mut Value) {
    for (parent, key) in [("", DIGEST_ANNOTATION), ("/spec/template", CONFIG_DIGEST_ANNOTATION)] {
        let pointer = format!("{parent}/metadata/annotations/{}", key.replace('/', "~1"));
        if let Some(digest) = object.pointer_mut(&pointer) {
            *digest = HIDDEN.into();
        }
    }
    for webhook in object.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten() {
        webhook["clientConfig"]["caBundle"] = HIDDEN.into();
    }
    if object["kind"] == "Secret" {
        for (_, value) in object["data"].as_object_mut().into_iter().flatten() {
            *value = HIDDEN.into();
        }
    }
}

/// A line for each change that the operator would make, once any upgrade is through. `given` is a
/// GPUManager, or the name of one in `management`.
pub fn diff<'a>(
    management: &'a Api,
    given: Result<Value, &'a str>,
    settings: &'a OperatorSettings,
) -> BoxFuture<'a, anyhow::Result<Vec<String>>> {
    Box::pin(async move {
        let gpu_manager_json = match given {
            Ok(json) => json,
            Err(name) => management
                .get(&gpu_manager_reference(name))
                .await?
                .with_context(|| format!("there is no GPUManager {name:?}"))?,
        };
        let manager = GpuManager::read(&gpu_manager_json, settings)?;
        manager.check()?;
        let mut cluster = management.clone();
        if let Some(name) = &manager.spec.cluster_name {
            let secret = format!("spec.clusterName: the Secret {}/{name}", manager.namespace);
            let text = kubeconfig::read(management, &manager.namespace, name)
                .await
                .map_err(to_anyhow)?
                .with_context(|| format!("{secret} was not found"))?;
            cluster = kubeconfig::connect(&text).await.map_err(|why| anyhow!("{secret} {why}"))?;
        }
        let operations = Operations { cluster: &cluster, gpu_manager_name: &manager.name };
        let mut lines = Vec::new();
        let secrets = Secrets::load(&operations, &manager).await.map_err(to_anyhow)?;
        for desired in
            (Renderer { manager: &manager, secrets: &secrets, image: &manager.image }).objects()
        {
            let what = title(&desired.object);
            match (operations.find(&desired.object).await.map_err(to_anyhow)?, desired.is_wanted) {
                (None, true) => lines.push(format!("+ {what}")),
                (Some(_), false) if !desired.is_data() => lines.push(format!("- {what}")),
                (Some(live), true) => lines.extend(describe_update(&live, &desired.object)),
                _ => {}
            }
        }
        Ok(lines)
    })
}

fn describe_update(live: &Value, wanted: &Value) -> Vec<String> {
    let what = title(wanted);
    let (digests, fields): (Vec<_>, Vec<_>) = differences(live, wanted)
        .into_iter()
        .partition(|difference| difference.field.ends_with(DIGEST_ANNOTATION));
    if fields.is_empty() && !digests.is_empty() {
        return vec![format!("~ {what}: drops a field that is no longer wanted")];
    }
    let is_secret = wanted["kind"] == "Secret";
    let describe = |Difference { field, live, wanted }| {
        if is_secret || field.ends_with("caBundle") {
            format!(r#"~ {what}: {field}: "(hidden)" -> "(hidden)""#)
        } else {
            format!("~ {what}: {field}: {live} -> {wanted}")
        }
    };
    fields.into_iter().map(describe).collect()
}

/// Deletes a GPUManager, and waits until the operator has removed its finalizer.
pub fn uninstall<'a>(management: &'a Api, name: &'a str) -> BoxFuture<'a, anyhow::Result<()>> {
    Box::pin(async move {
        let manager = gpu_manager_reference(name);
        anyhow::ensure!(
            management.get(&manager).await?.is_some(),
            "there is no GPUManager {name:?}"
        );
        management.delete(&manager).await?;
        while management.get(&manager).await?.is_some() {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Ok(())
    })
}
