//! Queues a command: stores its submitter's variables, and applies the objects that it stands for.

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_api::{self as api, RunRequest, RunResponse};
use berth_ledger::{Filter, StoredData};
use berth_manifest::{DataReferences, Intake, check_entry_name, check_name};
use berth_model::access::{Caller, TokenRole};
use berth_model::accounts::RunsAs;
use berth_model::object::Kind;
use berth_model::shape::Shape;
use berth_model::workload::WorkloadKind;
use berth_model::{is_default, names};
use futures_util::TryStreamExt;
use serde::de::IgnoredAny;
use serde_json::Value;
use uuid::Uuid;

use super::direct_write::DirectWrite;
use super::environment::take_environment;
use super::manifests::{self, Manifests};
use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::lines::Lines;
use crate::secrets::Sealed;
use crate::secrets::attachments::Purpose;
use crate::{Gateway, GatewayState, writes};

fn refuse(error: impl ToString) -> ApiError {
    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, error)
}

/// The same for every retry of the request.
fn generate_name(request: &RunRequest, request_id: Uuid) -> String {
    let program =
        request.name_prefix.as_ref().or(request.command.first()).or(request.image.as_ref());
    let program = program.and_then(|word| word.rsplit('/').next()).unwrap_or_default();
    let letters: String =
        program.chars().take_while(char::is_ascii_alphanumeric).take(20).collect();
    let stem = if letters.is_empty() { "run".into() } else { letters.to_lowercase() };
    format!("{stem}-{}", hex::encode(&request_id.as_bytes()[12..]))
}

impl Gateway {
    /// An apply would adopt an equal pod of the same name, and would change a gang that is running.
    async fn check_name_is_free(&self, manifests: &Manifests<'_>) -> Result<(), ApiError> {
        let Manifests { namespace, name, .. } = *manifests;
        let taken = |noun: &str, name: &str| {
            ApiError::new(
                StatusCode::CONFLICT,
                format!(
                    "{noun} {name:?} already exists; choose another --name, or run `berth delete {noun} {name}`"
                ),
            )
        };
        let first_member = manifests.pod_names().into_iter().next().filter(|_| manifests.is_gang());
        for name in first_member.as_deref().into_iter().chain([name]) {
            if let Some(found) =
                self.ledger.find_workload(namespace, name).await?.filter(|found| found.name == name)
            {
                return Err(taken(
                    if found.kind == WorkloadKind::Pod { "pod" } else { "job" },
                    name,
                ));
            }
        }
        if manifests.is_gang() {
            let filter = Filter {
                namespaces: Some(vec![namespace.to_owned()]),
                name: Some(name.to_owned()),
                ..Filter::default()
            };
            let binding =
                self.ledger.stored_objects(Kind::QueueBinding, &filter).try_next().await?;
            if binding.is_some_and(|(_, binding)| !binding.manifest.contains(names::ENDS_WITH_PODS))
            {
                return Err(taken("queuebinding", name));
            }
        }
        Ok(())
    }

    /// Otherwise the pod would fail only once its turn had come.
    async fn check_secrets_exist(&self, namespace: &str, pod: &Value) -> Result<(), ApiError> {
        let wanted = Vec::from_iter(DataReferences::of(pod).secrets);
        for name in &wanted {
            check_entry_name("secrets", name).map_err(refuse)?;
        }
        let stored = self.ledger.data_objects(Kind::Secret, namespace, &wanted).await?;
        match wanted
            .iter()
            .find(|wanted| !stored.iter().any(|StoredData { name, .. }| name == *wanted))
        {
            Some(name) => Err(refuse(format!(
                "there is no secret {name:?} in namespace {namespace:?}; `berth secret set {name}` stores one"
            ))),
            None => Ok(()),
        }
    }

    /// Each run of members that ask for the same needs that many nodes.
    async fn check_fit(&self, caller: &Caller, members: &[Value]) -> Result<(), ApiError> {
        let mut needed = 0;
        for alike in members.chunk_by(|one, other| one["spec"] == other["spec"]) {
            let is_pinned = alike[0]["spec"]["nodeSelector"][names::HOSTNAME_LABEL].is_string();
            needed += alike.len();
            let count = if is_pinned { 1 } else { needed };
            let shape = shape_of(caller, &alike[0])?;
            if let Some(why) = self.empty_nodes.why_too_few(&shape, count).await? {
                return Err(refuse(why));
            }
        }
        Ok(())
    }

    /// Adds `bytes` to `attachments`, and gives their id.
    async fn attach(
        &self,
        owner: &str,
        bytes: Option<Vec<u8>>,
        attachments: &mut Vec<Sealed>,
    ) -> Result<Option<Uuid>, ApiError> {
        let Some(bytes) = bytes else { return Ok(None) };
        let sealed = self.seal_attachment(owner, bytes).await?;
        let id = sealed.digest;
        attachments.push(sealed);
        Ok(Some(id))
    }
}

fn shape_of(caller: &Caller, pod: &Value) -> Result<Shape, ApiError> {
    let object = Intake::default().admit(pod.to_string().as_bytes())?;
    let draft = object.as_ref().and_then(|object| object.pod()).map(|(draft, _)| draft);
    let draft = draft.ok_or_else(|| refuse("the request stands for no pod"))?;
    let mut shape = Shape::clone(&draft.shape);
    shape.set_runs_as(RunsAs::of(caller).filter(|_| draft.has_processes));
    Ok(shape)
}

/// Queues a command, as `berth run` does.
#[utoipa::path(
    post,
    path = api::WORKLOADS,
    operation_id = "run",
    params(("idempotency-key" = Option<String>, Header, format = "uuid")),
    responses((status = OK, body = RunResponse))
)]
pub async fn submit(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    headers: HeaderMap,
    Json(mut request): Json<RunRequest>,
) -> Result<Json<RunResponse>, ApiError> {
    let caller = auth.require(&[TokenRole::Administrator, TokenRole::User], "change anything")?;
    let request_id = writes::request_id(caller, &headers, " run")?;
    let namespace = request.namespace.as_deref().or(caller.default_namespace());
    let namespace = &namespace.unwrap_or(names::DEFAULT_NAMESPACE).to_owned();
    super::check_namespace(&auth, namespace)?;
    let name = &request.name.clone().unwrap_or_else(|| generate_name(&request, request_id));
    check_name("name", name).map_err(refuse)?;
    manifests::check(&request).map_err(refuse)?;

    let environment = take_environment(&mut request).map_err(refuse)?;
    let input = request.input_data.take().map(|data| BASE64_STANDARD.decode(data)).transpose();
    let input = input.map_err(|_| refuse("inputData: is not base64"))?;
    let mut manifests =
        Manifests { request: &request, namespace, name, environment: None, input: None };
    if request.name.is_some()
        && let Err(taken) = gateway.check_name_is_free(&manifests).await
        // A retry finds the name taken by its own first attempt.
        && gateway.ledger.earlier_response::<IgnoredAny>(Some(request_id)).await?.is_none()
    {
        return Err(taken);
    }
    let environment = (!is_default(&environment)).then(|| serde_json::to_vec(&environment));
    let environment = environment.transpose().map_err(berth_ledger::Error::from)?;
    let mut attachments = Vec::new();
    manifests.environment = gateway.attach(&caller.name, environment, &mut attachments).await?;
    manifests.input = gateway.attach(&caller.name, input, &mut attachments).await?;
    let pod = manifests.pod().map_err(refuse)?;
    gateway.check_secrets_exist(namespace, &pod).await?;
    let pods = manifests.pod_names();
    manifests.check_size(&pod).map_err(refuse)?;
    if request.must_fit {
        gateway.check_fit(caller, &manifests.members(&pod, name, false)).await?;
    }
    let is_spread = manifests.is_gang()
        && (request.must_fit
            || gateway.empty_nodes.are_enough(&shape_of(caller, &pod)?, pods.len()).await?);

    let lines = manifests.lines(pod, is_spread).map_err(refuse)?;
    let direct = DirectWrite { caller, request_id, lines: &lines, attachments: &attachments };
    let (response, number) = match direct.publish(&gateway).await {
        Some(published) => published,
        None => {
            for sealed in &attachments {
                gateway.store_attachment(&caller.name, sealed, Purpose::ThisRequest).await?;
            }
            let lines = Lines::new(&HeaderMap::new(), lines.into())?;
            let Json(response) =
                writes::apply_objects(&gateway, &auth, request_id, lines, false).await?;
            let number = match pods.first() {
                Some(first) => gateway.ledger.number_of_pod(namespace, first).await?,
                None => None,
            };
            (response, number)
        }
    };
    Ok(Json(RunResponse {
        number,
        namespace: namespace.clone(),
        name: name.clone(),
        pods,
        warnings: response.warnings,
    }))
}
