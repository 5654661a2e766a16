//! The certificate that a process presents, and the authorities that a client trusts.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};

use crate::{SettingsError, Sources};

/// A certificate chain and its private key, as PEM files.
#[derive(Clone, Debug)]
pub struct Identity {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// What a client requires of a server before sending a token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Trust {
    /// Replaces the system's authorities, and overrides `ca_file`.
    pub ca: Option<PinnedCa>,
    /// Replaces the system's authorities.
    pub ca_file: Option<PathBuf>,
    pub allow_plain_http: bool,
}

impl Trust {
    pub fn from_ca_file(ca_file: Option<&Path>) -> Self {
        Self { ca_file: ca_file.map(Path::to_owned), ..Self::default() }
    }
}

/// An authority's certificate, written as one word to fit on a command line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

impl Sources {
    pub(crate) fn identity(
        &self,
        certificate: &'static str,
        key: &'static str,
    ) -> Result<Option<Identity>, SettingsError> {
        match (self.readable_file(certificate)?, self.readable_file(key)?) {
            (Some(certificate), Some(key)) => Ok(Some(Identity { certificate, key })),
            (Some(_), None) => Err(self.invalid(key, format!("is required with {certificate}"))),
            (None, Some(_)) => Err(self.invalid(certificate, format!("is required with {key}"))),
            (None, None) => Ok(None),
        }
    }
}
