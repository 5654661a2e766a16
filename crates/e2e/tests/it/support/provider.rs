//! A real OpenID Connect provider: Debian's Glewlwyd.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::cluster::Spawned;
use super::{eventually, http, run, tools};

const CLIENT: &str = "berth";
const CLIENT_SECRET: &str = "a-secret-of-this-test";
const PASSWORD: &str = "password";
const SCOPES: &str = "openid profile";

/// Replaces Glewlwyd's page, which needs further packages, and calls the same API.
const LOGIN_PAGE: &str = r#"<!doctype html><title>Provider</title><link rel="icon" href="data:,">
<form><input name="username"><button>Continue</button></form>
<script>
document.forms[0].onsubmit = async event => {
    event.preventDefault();
    const body = JSON.stringify({username: event.target.username.value, password: "password"});
    await fetch("/api/auth/", {method: "POST", headers: {"content-type": "application/json"}, body});
    location = new URLSearchParams(location.search).get("callback_url") + "&g_continue";
};
</script>"#;

pub struct Provider {
    url: String,
    _server: Spawned,
    home: TempDir,
}

/// `usr` is where Glewlwyd's package was unpacked. Accounts get a list of groups.
fn make_database(usr: &Path, home: &Path) -> Option<()> {
    let script = r#"{ zcat "$0"; cat; } | "$1" database"#;
    let groups = r#"UPDATE g_user_module_instance SET gumi_parameters = json_set(
        gumi_parameters, '$."data-format".groups', json('{"multiple": true, "read": true, "write": true}'));"#;
    let mut command = Command::new("sh");
    command.args(["-c", script]).arg(usr.join("share/doc/glewlwyd/database/init.sqlite3.sql.gz"));
    run(command.arg(tools::find("sqlite3")?).current_dir(home), groups).ok();
    Some(())
}

fn config(usr: &Path, port: u16) -> String {
    let modules = usr.join("lib/glewlwyd").display().to_string();
    format!(
        r#"port = {port}; bind_address = "127.0.0.1"; external_url = "http://127.0.0.1:{port}";
           api_prefix = "api"; login_url = "login.html"; static_files_path = "pages";
           static_files_mime_types = ({{extension = ".html"; mime_type = "text/html";}});
           log_mode = "console"; log_level = "ERROR"; hash_algorithm = "SHA512";
           cookie_secure = 0; session_key = "provider"; session_expiration = 3600;
           admin_scope = "g_admin"; profile_scope = "g_profile";
           user_module_path = "{modules}/user"; client_module_path = "{modules}/client";
           user_auth_scheme_module_path = "{modules}/scheme"; plugin_module_path = "{modules}/plugin";
           database = {{type = "sqlite3"; path = "database";}};"#
    )
}

impl Provider {
    pub fn start() -> Option<Self> {
        let program = tools::find("glewlwyd")?.canonicalize().unwrap();
        let usr = program.parent()?.parent()?;
        let home = TempDir::new().unwrap();
        let port = tools::free_port();
        make_database(usr, home.path())?;
        std::fs::create_dir(home.path().join("pages")).unwrap();
        for (name, text) in [
            ("config", &*config(usr, port)),
            ("pages/login.html", LOGIN_PAGE),
            ("secret", CLIENT_SECRET),
        ] {
            std::fs::write(home.path().join(name), text).unwrap();
        }
        let mut server = Command::new(&program);
        server.args(["--config-file", "config"]).current_dir(home.path()).stdout(Stdio::null());
        let provider = Self {
            url: format!("http://127.0.0.1:{port}/api"),
            _server: Spawned(server.spawn().unwrap()),
            home,
        };
        eventually("the provider listens", || http::get(&provider.url));
        provider.enable_openid_connect(&tools::find("openssl")?);
        Some(provider)
    }

    fn enable_openid_connect(&self, openssl: &Path) {
        let key = run(Command::new(openssl).args(["genrsa", "2048"]), "").ok().stdout;
        let public = run(Command::new(openssl).args(["rsa", "-pubout"]), &key).ok().stdout;
        let token_claim = |name, property| json!({"name": name, "user-property": property, "type": "string", "mandatory": true});
        let parameters = json!({
            "iss": self.issuer(), "jwt-type": "rsa", "jwt-key-size": "256", "key": key, "cert": public, "jwks-show": true,
            "auth-type-code-enabled": true, "auth-type-refresh-enabled": true, "pkce-allowed": true, "pkce-required": true,
            "auth-type-device-enabled": true, "device-authorization-interval": 1, "device-authorization-expiration": 600,
            "subject-type": "public", "allowed-scope": ["openid", "profile"],
            "claims": [token_claim("groups", "groups"), token_claim("preferred_username", "username")],
        });
        let plugin =
            json!({"module": "oidc", "name": "oidc", "display_name": "", "parameters": parameters});
        self.call_as("admin", "POST /mod/plugin/", plugin);
        self.call_as(
            "admin",
            "POST /scope/",
            json!({"name": "profile", "password_required": true}),
        );
    }

    fn issuer(&self) -> String {
        format!("{}/oidc", self.url)
    }

    /// The settings of a gateway that uses this provider.
    pub fn settings(&self) -> [(&'static str, String); 3] {
        let secret = self.home.path().join("secret").display().to_string();
        [
            ("BERTH_OIDC_ISSUER", self.issuer()),
            ("BERTH_OIDC_CLIENT_ID", CLIENT.to_owned()),
            ("BERTH_OIDC_CLIENT_SECRET_FILE", secret),
        ]
    }

    pub fn register(&self, gateway: &str) {
        let client = json!({
            "client_id": CLIENT, "client_secret": CLIENT_SECRET, "confidential": true, "enabled": true, "scope": [],
            "redirect_uri": [format!("{gateway}/login/callback")],
            "authorization_type": ["code", "device_authorization"],
            "token_endpoint_auth_method": ["client_secret_basic"],
        });
        self.call_as("admin", "POST /client/", client);
    }

    /// Adds a person who has already consented to Berth reading their profile.
    pub fn add_person(&self, login: &str, groups: &[&str]) {
        let person = json!({
            "username": login, "password": PASSWORD, "enabled": true, "groups": groups,
            "scope": ["openid", "profile", "g_profile"],
        });
        self.call_as("admin", "POST /user/", person);
        self.call_as(login, &format!("PUT /auth/grant/{CLIENT}"), json!({"scope": SCOPES}));
    }

    /// `url` is the one that `berth login` prints.
    pub fn approve(&self, login: &str, url: &str) {
        let headers = [("cookie", &*self.session_of(login))];
        let reply = http::try_request("GET", &format!("{url}&g_continue"), &headers, "").unwrap();
        super::assert_mentions(reply.header("location"), &["deviceComplete"]);
    }

    fn session_of(&self, login: &str) -> String {
        let given = json!({"username": login, "password": PASSWORD});
        let reply = self.call("", "POST /auth/", given);
        reply.header("set-cookie").split(';').next().unwrap().to_owned()
    }

    #[track_caller]
    fn call_as(&self, login: &str, route: &str, body: Value) {
        self.call(&self.session_of(login), route, body);
    }

    #[track_caller]
    fn call(&self, cookie: &str, route: &str, body: Value) -> http::Reply {
        let (method, path) = route.split_once(' ').unwrap();
        let headers = [("cookie", cookie), ("content-type", "application/json")];
        let url = format!("{}{path}", self.url);
        let reply = http::try_request(method, &url, &headers, &body.to_string()).unwrap();
        assert_eq!(reply.status, 200, "{route}: {}", reply.body);
        reply
    }
}
