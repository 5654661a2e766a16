//! The requests to an OpenID Connect provider. No state is kept between two, so any gateway can
//! make the next.

use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, anyhow};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use berth_runtime::http::Trust;
use berth_settings::{OidcSettings, SSO_PREFIX};
use openidconnect::core::{self, CoreClient, CoreDeviceAuthorizationResponse, CoreTokenResponse};
use openidconnect::{
    AdditionalClaims, AdditionalProviderMetadata, AsyncHttpClient, AuthorizationCode, ClientId,
    ClientSecret, CsrfToken, DeviceAuthorizationUrl, EndpointMaybeSet, EndpointNotSet, EndpointSet,
    HttpRequest, HttpResponse, IssuerUrl, Nonce, OAuth2TokenResponse, PkceCodeChallenge,
    PkceCodeVerifier, ProviderMetadata, RedirectUrl, Scope, TokenResponse, UserInfoClaims,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Person;

const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct DeviceEndpoint {
    device_authorization_endpoint: Option<DeviceAuthorizationUrl>,
}

impl AdditionalProviderMetadata for DeviceEndpoint {}

#[derive(Debug, Serialize, Deserialize)]
struct OtherClaims {
    #[serde(flatten)]
    all: Map<String, Value>,
}

impl AdditionalClaims for OtherClaims {}

type Metadata = ProviderMetadata<
    DeviceEndpoint,
    core::CoreAuthDisplay,
    core::CoreClientAuthMethod,
    core::CoreClaimName,
    core::CoreClaimType,
    core::CoreGrantType,
    core::CoreJweContentEncryptionAlgorithm,
    core::CoreJweKeyManagementAlgorithm,
    core::CoreJsonWebKey,
    core::CoreResponseMode,
    core::CoreResponseType,
    core::CoreSubjectIdentifierType,
>;

type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

struct Http(ureq::Agent);

impl<'c> AsyncHttpClient<'c> for Http {
    type Error = ureq::Error;
    type Future = Pin<Box<dyn Future<Output = Result<HttpResponse, ureq::Error>> + Send>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        let agent = self.0.clone();
        let call = move || {
            let request = agent.configure_request(request).timeout_global(Some(REPLY_TIMEOUT));
            let (head, mut body) = agent.run(request.build())?.into_parts();
            Ok(HttpResponse::from_parts(head, body.read_to_vec()?))
        };
        Box::pin(async { tokio::task::spawn_blocking(call).await.expect("a call does not panic") })
    }
}

/// What a browser carries from the start of a sign-in to its end.
#[derive(Serialize, Deserialize)]
pub struct Attempt {
    pub state: String,
    nonce: Nonce,
    verifier: PkceCodeVerifier,
    redirect: RedirectUrl,
}

pub enum PollResult {
    /// Not approved yet. Poll again after this long.
    Pending(Duration),
    Done(Person),
}

pub struct Provider {
    settings: OidcSettings,
    issuer: IssuerUrl,
    http: Http,
}

impl Provider {
    /// Sends nothing, so that the gateway starts while the provider is down.
    pub fn new(settings: OidcSettings, allow_plain_http: bool) -> anyhow::Result<Self> {
        let trust = Trust { allow_plain_http, ..Trust::from_ca_file(settings.ca_file.as_deref()) };
        Ok(Self {
            http: Http(berth_runtime::http::client(&settings.issuer, &trust)?),
            issuer: IssuerUrl::new(settings.issuer.clone())?,
            settings,
        })
    }

    /// Reads the provider's metadata, with its current keys.
    async fn discover(&self) -> anyhow::Result<(Client, Option<DeviceAuthorizationUrl>)> {
        let metadata = Metadata::discover_async(self.issuer.clone(), &self.http).await;
        let metadata = metadata.with_context(|| format!("reading {}", self.settings.issuer))?;
        let device_url = metadata.additional_metadata().device_authorization_endpoint.clone();
        let secret = self.settings.client_secret.as_ref();
        let client = CoreClient::from_provider_metadata(
            metadata,
            ClientId::new(self.settings.client_id.clone()),
            secret.map(|secret| ClientSecret::new(secret.expose().to_owned())),
        );
        Ok((client, device_url))
    }

    fn scopes(&self) -> Vec<Scope> {
        self.settings.scopes.iter().cloned().map(Scope::new).collect()
    }

    /// Returns the URL to send the browser to. The browser comes back to `redirect`.
    pub async fn begin_in_browser(&self, redirect: String) -> anyhow::Result<(String, Attempt)> {
        let redirect = RedirectUrl::new(redirect)?;
        let client = self.discover().await?.0.set_redirect_uri(redirect.clone());
        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let flow = core::CoreAuthenticationFlow::AuthorizationCode;
        let request = client.authorize_url(flow, CsrfToken::new_random, Nonce::new_random);
        let (url, state, nonce) =
            request.add_scopes(self.scopes()).set_pkce_challenge(challenge).url();
        Ok((url.into(), Attempt { state: state.into_secret(), nonce, verifier, redirect }))
    }

    pub async fn finish_in_browser(
        &self,
        attempt: Attempt,
        code: String,
    ) -> anyhow::Result<Person> {
        let client = self.discover().await?.0.set_redirect_uri(attempt.redirect);
        let exchange = client.exchange_code(AuthorizationCode::new(code))?;
        let tokens = exchange.set_pkce_verifier(attempt.verifier).request_async(&self.http).await?;
        self.person(&client, &tokens, Some(attempt.nonce)).await
    }

    pub async fn begin_on_device(&self) -> anyhow::Result<CoreDeviceAuthorizationResponse> {
        let (client, device_url) = self.discover().await?;
        let device_url = device_url.context("it does not offer the device flow")?;
        let client = client.set_device_authorization_url(device_url);
        Ok(client
            .exchange_device_code()
            .add_scopes(self.scopes())
            .request_async(&self.http)
            .await?)
    }

    /// Asks once whether the person has approved.
    pub async fn poll(
        &self,
        grant: &CoreDeviceAuthorizationResponse,
    ) -> anyhow::Result<PollResult> {
        let (client, _) = self.discover().await?;
        // The library would sleep and poll again. The CLI does that instead, and takes no permit
        // meanwhile.
        let (interval_sender, mut intervals) = tokio::sync::mpsc::unbounded_channel();
        let sleep = move |interval| {
            let _ = interval_sender.send(interval);
            std::future::pending()
        };
        let exchange = client.exchange_device_access_token(grant)?;
        let tokens = tokio::select! {
            tokens = exchange.request_async(&self.http, sleep, None) => tokens?,
            Some(interval) = intervals.recv() => return Ok(PollResult::Pending(interval)),
        };
        self.person(&client, &tokens, None).await.map(PollResult::Done)
    }

    /// The device flow has no `nonce`.
    async fn person(
        &self,
        client: &Client,
        tokens: &CoreTokenResponse,
        nonce: Option<Nonce>,
    ) -> anyhow::Result<Person> {
        let id_token = tokens.id_token().context("it gave no ID token")?;
        let verifier = client.id_token_verifier();
        let verified = match nonce {
            Some(nonce) => id_token.claims(&verifier, &nonce),
            None => id_token.claims(&verifier, |_: Option<&Nonce>| Ok(())),
        };
        let subject = verified.context("checking its ID token")?.subject().clone();
        let encoded = id_token.to_string();
        let payload =
            BASE64_URL_SAFE_NO_PAD.decode(encoded.split('.').nth(1).unwrap_or_default())?;
        let mut claims: Map<String, Value> = serde_json::from_slice(&payload)?;

        // A provider may keep all but the subject out of the ID token.
        let OidcSettings { name_claim, groups_claim, account_claim, .. } = &self.settings;
        let mut wanted = [name_claim, groups_claim].into_iter().chain(account_claim);
        if wanted.any(|claim| !claims.contains_key(claim))
            && let Ok(request) =
                client.user_info(tokens.access_token().clone(), Some(subject.clone()))
        {
            let more: UserInfoClaims<OtherClaims, core::CoreGenderClaim> =
                request.request_async(&self.http).await.context("reading the person's claims")?;
            let mut more: Map<String, Value> = serde_json::from_value(serde_json::to_value(more)?)?;
            more.append(&mut claims);
            claims = more;
        }
        self.read_claims(&claims, subject.into())
    }

    fn read_claims(&self, claims: &Map<String, Value>, subject: String) -> anyhow::Result<Person> {
        let text = |claim: &str, setting: &str| {
            let text = claims.get(claim).and_then(Value::as_str).map(str::to_owned);
            text.with_context(|| {
                format!("it gave no claim {claim:?}; see {setting} and oidc_scopes")
            })
        };
        let account = self.settings.account_claim.as_ref().map(|claim| {
            let account = text(claim, "oidc_account_claim")?;
            berth_model::accounts::check_account(&account)
                .map_err(|cause| anyhow!("the account {account:?} {cause}"))?;
            anyhow::Ok(account)
        });
        let groups = match claims.get(&self.settings.groups_claim) {
            Some(Value::Array(all)) => all.iter().filter_map(Value::as_str).collect(),
            one => Vec::from_iter(one.and_then(Value::as_str)),
        };
        Ok(Person {
            source: SSO_PREFIX,
            username: text(&self.settings.name_claim, "oidc_name_claim")?,
            subject: format!("{} {subject}", self.settings.issuer),
            account: account.transpose()?,
            groups: groups.into_iter().map(|group| format!("{SSO_PREFIX}{group}")).collect(),
        })
    }
}
