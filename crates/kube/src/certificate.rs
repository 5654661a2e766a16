//! Self-signed certificates.

use std::time::{Duration, SystemTime};

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
/// Allows for clock skew.
const BACKDATED_BY: Duration = Duration::from_secs(3600);

/// The certificate and the key are PEM.
pub struct Certificate {
    pub certificate: String,
    pub key: String,
    pub expires: SystemTime,
}

impl Certificate {
    /// `hosts` are names or addresses.
    pub fn new(hosts: Vec<String>, years: u32) -> anyhow::Result<Self> {
        let key = rcgen::KeyPair::generate()?;
        let mut params = rcgen::CertificateParams::new(hosts)?;
        let now = SystemTime::now();
        let expires = now + years * YEAR;
        params.distinguished_name.push(rcgen::DnType::CommonName, "Berth");
        params.not_before = (now - BACKDATED_BY).into();
        params.not_after = expires.into();
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem(), expires })
    }
}
