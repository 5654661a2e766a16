//! The gateway's certificate authority, and the server certificate that the authority issues.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use berth_runtime::tls::{self, PinnedCa};
use berth_runtime::{describe, files, host_name, network};
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

/// The authority's key, and then its certificate.
const FILE: &str = "authority.pem";
const DAY: Duration = Duration::from_secs(24 * 3600);
/// Every `berth join` command pins the authority's certificate, which must therefore outlast the
/// machines.
const AUTHORITY_DAYS: u32 = 30 * 365;
const CERTIFICATE_DAYS: u32 = 90;
/// A renewal also picks up any address that the machine has gained.
const RENEW_AFTER: Duration = Duration::from_secs(3600);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: CertificateDer<'static>,
    issued: Mutex<Issued>,
}

struct Issued {
    /// The names in the certificate, other than the machine's name and addresses.
    hosts: BTreeSet<String>,
    key: Arc<CertifiedKey>,
    at: SystemTime,
}

/// A certificate is valid from yesterday, to allow for clock skew.
fn params(name: &str, hosts: Vec<String>, days: u32) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + days * DAY).into();
    Ok(params)
}

fn authority_params() -> Result<CertificateParams, rcgen::Error> {
    let mut params = params("Berth authority", Vec::new(), AUTHORITY_DAYS)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(params)
}

fn issue(issuer: &Issuer<KeyPair>, hosts: BTreeSet<String>) -> anyhow::Result<Issued> {
    let mut names = hosts.clone();
    names.extend(network::addresses().iter().map(ToString::to_string));
    names.extend(["localhost".to_owned(), host_name()].into_iter().filter(|name| name.is_ascii()));
    let mut params = params("Berth gateway", Vec::from_iter(names), CERTIFICATE_DAYS)?;
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    let chain = vec![params.signed_by(&key, issuer)?.der().clone()];
    let private = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
    let key = Arc::new(CertifiedKey::from_der(chain, private, &tls::provider())?);
    Ok(Issued { hosts, key, at: SystemTime::now() })
}

impl Authority {
    /// Opens the authority in `dir`, and first creates one if there is none.
    pub fn open(dir: &Path, hosts: BTreeSet<String>) -> anyhow::Result<Self> {
        let path = dir.join(FILE);
        let open = || {
            if !path.exists() {
                let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
                let pem = key.serialize_pem() + &authority_params()?.self_signed(&key)?.pem();
                files::replace(&path, pem.as_bytes(), true)?;
            }
            let key = KeyPair::try_from(&PrivatePkcs8KeyDer::from_pem_file(&path)?)?;
            let issuer = Issuer::new(authority_params()?, key);
            let issued = issue(&issuer, hosts)?.into();
            anyhow::Ok(Self { issuer, certificate: CertificateDer::from_pem_file(&path)?, issued })
        };
        open().with_context(|| format!("opening the authority in {}", path.display()))
    }

    pub fn pinned(&self) -> PinnedCa {
        PinnedCa(self.certificate.clone())
    }

    pub fn certify(&self, hosts: BTreeSet<String>) -> anyhow::Result<()> {
        *self.issued.lock() = issue(&self.issuer, hosts)?;
        Ok(())
    }
}

impl std::fmt::Debug for Authority {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Authority")
    }
}

impl ResolvesServerCert for Authority {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        let mut issued = self.issued.lock();
        if !issued.at.elapsed().is_ok_and(|age| age < RENEW_AFTER) {
            match issue(&self.issuer, issued.hosts.clone()) {
                Ok(renewed) => *issued = renewed,
                Err(error) => tracing::warn!("keeping the certificate: {}", describe(&*error)),
            }
        }
        Some(issued.key.clone())
    }
}
