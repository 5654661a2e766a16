//! A certificate that is its own authority.

use std::time::{Duration, SystemTime};

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
/// For clocks that disagree.
const BACKDATED_BY: Duration = Duration::from_secs(3600);

/// As PEM.
pub struct Certificate {
    pub certificate: String,
    pub key: String,
    pub expires: SystemTime,
}

impl Certificate {
    /// `hosts` are names or addresses.
    pub fn new(hosts: Vec<String>, years: u32) -> anyhow::Result<Self> {
        let (key, mut params, now) =
            (rcgen::KeyPair::generate()?, rcgen::CertificateParams::new(hosts)?, SystemTime::now());
        params.distinguished_name.push(rcgen::DnType::CommonName, "Berth");
        (params.not_before, params.not_after) =
            ((now - BACKDATED_BY).into(), (now + years * YEAR).into());
        Ok(Self {
            certificate: params.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
            expires: now + years * YEAR,
        })
    }
}
