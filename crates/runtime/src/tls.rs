//! The certificate that a server presents, and the servers that a client trusts.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
pub use berth_settings::PinnedCa;
use berth_settings::{Identity, Trust};
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::describe;

pub fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = certificates.with_context(|| format!("reading {}", path.display()))?;
    anyhow::ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but the NATS and Postgres clients use it too"
)]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn roots(trust: &Trust) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    Ok(match (&trust.ca, &trust.ca_file) {
        (Some(PinnedCa(certificate)), _) => vec![certificate.clone()],
        (None, Some(file)) => read_certificates(file)?,
        (None, None) => rustls_native_certs::load_native_certs().certs,
    })
}

/// For a connection that is no plain HTTP request.
pub fn client_config(trust: &Trust) -> anyhow::Result<Arc<rustls::ClientConfig>> {
    let mut store = rustls::RootCertStore::empty();
    store.add_parsable_certificates(roots(trust)?);
    let config = rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_root_certificates(store).with_no_client_auth()))
}

pub fn client(trust: &Trust) -> anyhow::Result<TlsConfig> {
    let roots: Vec<_> =
        roots(trust)?.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    Ok(TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider())
        .root_certs(RootCerts::new_with_certs(&roots))
        .build())
}

/// The files are read for each handshake, so that a renewed certificate takes effect at once.
pub fn server(files: Identity) -> anyhow::Result<Arc<rustls::ServerConfig>> {
    server_with(Arc::new(ReloadingResolver { last_valid: read_identity(&files)?.into(), files }))
}

pub fn server_with(
    certificates: Arc<dyn ResolvesServerCert>,
) -> anyhow::Result<Arc<rustls::ServerConfig>> {
    let config = rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_no_client_auth().with_cert_resolver(certificates)))
}

fn read_identity(Identity { certificate, key }: &Identity) -> anyhow::Result<Arc<CertifiedKey>> {
    let chain = read_certificates(certificate)?;
    let private = PrivateKeyDer::from_pem_file(key).ok();
    let private = private.with_context(|| format!("{} holds no PEM key", key.display()))?;
    let both_paths = || format!("{} and {}", certificate.display(), key.display());
    Ok(Arc::new(CertifiedKey::from_der(chain, private, &provider()).with_context(both_paths)?))
}

#[derive(Debug)]
struct ReloadingResolver {
    files: Identity,
    last_valid: Mutex<Arc<CertifiedKey>>,
}

impl ResolvesServerCert for ReloadingResolver {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        let mut last_valid = self.last_valid.lock();
        match read_identity(&self.files) {
            Ok(read) => *last_valid = read,
            Err(error) => tracing::warn!("keeping the certificate: {}", describe(&*error)),
        }
        Some(last_valid.clone())
    }
}
