//! The certificate that a server shows, and the servers that a client believes.

use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::describe;
use crate::http::Trust;
use crate::settings::Identity;

pub fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = certificates.with_context(|| format!("reading {}", path.display()))?;
    anyhow::ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}

#[allow(
    deprecated,
    reason = "it lacks post-quantum key exchange, but the NATS and Postgres clients use it too"
)]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// An authority's certificate, which is written as one word so that it fits a command line.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PinnedCa(pub CertificateDer<'static>);

impl FromStr for PinnedCa {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let der = BASE64_URL_SAFE_NO_PAD.decode(text).ok().map(CertificateDer::from);
        let der = der.filter(|der| rustls::RootCertStore::empty().add(der.clone()).is_ok());
        der.map(Self).ok_or("is not a certificate as `berth join` prints it; was the line cut?")
    }
}

impl TryFrom<String> for PinnedCa {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<PinnedCa> for String {
    fn from(ca: PinnedCa) -> Self {
        BASE64_URL_SAFE_NO_PAD.encode(ca.0)
    }
}

pub fn client(trust: &Trust) -> anyhow::Result<TlsConfig> {
    let roots = match (&trust.ca, &trust.ca_file) {
        (Some(PinnedCa(certificate)), _) => vec![certificate.clone()],
        (None, Some(file)) => read_certificates(file)?,
        (None, None) => rustls_native_certs::load_native_certs().certs,
    };
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    Ok(TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider())
        .root_certs(RootCerts::new_with_certs(&roots))
        .build())
}

/// The files are read for each handshake, so that a renewed certificate counts at once.
pub fn server(files: Identity) -> anyhow::Result<Arc<rustls::ServerConfig>> {
    server_with(Arc::new(Renewable { last_sound: read_identity(&files)?.into(), files }))
}

pub fn server_with(
    certificates: Arc<dyn ResolvesServerCert>,
) -> anyhow::Result<Arc<rustls::ServerConfig>> {
    let config = rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_no_client_auth().with_cert_resolver(certificates)))
}

fn read_identity(Identity { certificate, key }: &Identity) -> anyhow::Result<Arc<CertifiedKey>> {
    let (chain, private) =
        (read_certificates(certificate)?, PrivateKeyDer::from_pem_file(key).ok());
    let private = private.with_context(|| format!("{} holds no PEM key", key.display()))?;
    let both = || format!("{} and {}", certificate.display(), key.display());
    Ok(Arc::new(CertifiedKey::from_der(chain, private, &provider()).with_context(both)?))
}

#[derive(Debug)]
struct Renewable {
    files: Identity,
    last_sound: Mutex<Arc<CertifiedKey>>,
}

impl ResolvesServerCert for Renewable {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        let mut last_sound = self.last_sound.lock();
        match read_identity(&self.files) {
            Ok(read) => *last_sound = read,
            Err(error) => tracing::warn!("keeping the certificate: {}", describe(&*error)),
        }
        Some(last_sound.clone())
    }
}
