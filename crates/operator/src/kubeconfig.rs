//! Reaching another cluster, by the kubeconfig in a Secret.

use berth_kube::Api;
use berth_manifest::items;
use serde_json::Value;

use crate::object::reference;
use crate::secrets::decode_data;
use crate::{Cluster, Failure};

/// The Secret's key, as Berth and as Cluster API name it.
const KEYS: [&str; 2] = ["kubeconfig", "value"];
/// The allowed fields of each list's entries. Any other field runs a command, reads a file of the operator's, or is unknown.
const ALLOWED_FIELDS: [(&str, &str, &[&str]); 2] = [
    (
        "users",
        "user",
        &[
            "token",
            "client-certificate-data",
            "client-key-data",
            "username",
            "password",
            "as",
            "as-groups",
            "extensions",
        ],
    ),
    (
        "clusters",
        "cluster",
        &[
            "server",
            "certificate-authority-data",
            "insecure-skip-tls-verify",
            "tls-server-name",
            "disable-compression",
            "extensions",
        ],
    ),
];

/// `None` if there is no such Secret.
pub async fn read(
    management: &dyn Cluster,
    namespace: &str,
    name: &str,
) -> Result<Option<String>, Failure> {
    let secret = reference("v1", "Secret", namespace, name);
    let found = management.get(&secret).await.map_err(Failure::from_api("reading", &secret))?;
    Ok(found.map(|secret| {
        let mut data = decode_data(Some(secret));
        KEYS.iter().find_map(|key| data.remove(*key)).unwrap_or_default()
    }))
}

/// An error never quotes the text, which holds credentials.
pub async fn connect(text: &str) -> Result<Api, String> {
    let unreadable =
        || format!("holds no kubeconfig that can be read, under the key {:?}", KEYS[0]);
    let config: Value = serde_saphyr::from_str(text).map_err(|_| unreadable())?;
    for (list, entry, allowed) in ALLOWED_FIELDS {
        for (index, item) in items(&config[list]).iter().enumerate() {
            let mut given =
                item[entry].as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
            if let Some((key, _)) = given.find(|(key, _)| !allowed.contains(&key.as_str())) {
                let key: String = key.escape_debug().take(40).collect();
                return Err(format!(
                    "is refused: {list}[{index}].{entry}.{key} could run a command or read a local file; embed a token or a certificate"
                ));
            }
        }
    }
    // Pass on the value that was checked, in case the two parsers disagree about the text.
    Api::from_text(&config.to_string()).await.map_err(|_| unreadable())
}
