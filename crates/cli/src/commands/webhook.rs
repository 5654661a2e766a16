//! `berth webhook`.

use std::path::PathBuf;

use anyhow::Context;
use berth_kube::{Certificate, webhook_configuration};
use berth_runtime::files;
use ureq::http::Uri;

use crate::output;

fn parse_url(text: &str) -> Result<Uri, &'static str> {
    let is_bare = |url: &Uri| {
        url.scheme_str() == Some("https") && url.path_and_query().is_none_or(|path| path == "/")
    };
    text.parse().ok().filter(is_bare).ok_or("write it as https://HOST:PORT")
}

/// Print what tells Kubernetes of the admission webhook, for a Berth that runs outside the cluster
///
/// Then give pod-assignment the settings webhook_listen and webhook_cert_dir. The operator does all this itself.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth webhook --url https://10.0.0.5:7443 --cert-dir webhook | kubectl apply -f -
  BERTH_WEBHOOK_LISTEN=10.0.0.5:7443 BERTH_WEBHOOK_CERT_DIR=webhook berth up -d --kubeconfig ~/.kube/config")]
pub struct Webhook {
    /// Where the API server can reach pod-assignment
    #[arg(long, value_parser = parse_url)]
    url: Uri,
    /// The folder of tls.crt and tls.key, which are made, for a year, if they are missing
    #[arg(long, value_name = "FOLDER")]
    cert_dir: PathBuf,
}

impl Webhook {
    pub fn run(self) -> anyhow::Result<()> {
        let certificate = self.cert_dir.join("tls.crt");
        let host = berth_runtime::http::host_of(&self.url);
        if !certificate.exists() {
            let made = Certificate::new(vec![host.to_owned()], 1)?;
            std::fs::create_dir_all(&self.cert_dir)
                .and_then(|()| {
                    files::replace(&self.cert_dir.join("tls.key"), made.key.as_bytes(), true)
                })
                .and_then(|()| files::replace(&certificate, made.certificate.as_bytes(), true))
                .with_context(|| format!("writing a certificate in {}", self.cert_dir.display()))?;
        }
        let authority =
            Some(self.cert_dir.join("ca.crt")).filter(|file| file.exists()).unwrap_or(certificate);
        berth_runtime::tls::read_certificates(&authority)?;
        let address = serde_json::json!({"url": format!("{}mutate", self.url)});
        output::print_manifests([&webhook_configuration(
            address,
            &std::fs::read_to_string(authority)?,
            None,
            // kube-bridge writes in the routes and the kinds that it has been given.
            &Default::default(),
            &Default::default(),
        )])
    }
}
