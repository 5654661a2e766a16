//! Unix accounts that only the test's processes can see, so that the machine's accounts stay unchanged.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::tools;

pub struct Accounts(TempDir);

impl Accounts {
    pub fn new() -> Option<Self> {
        if !tools::is_root("make accounts") {
            return None;
        }
        let dir = TempDir::new().unwrap();
        std::fs::set_permissions(dir.path(), Permissions::from_mode(0o755)).unwrap();
        for name in ["passwd", "group"] {
            std::fs::copy(format!("/etc/{name}"), dir.path().join(name)).unwrap();
        }
        Some(Self(dir))
    }

    fn append(&self, file: &str, line: &str) {
        let mut file = File::options().append(true).open(self.0.path().join(file)).unwrap();
        file.write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// Adds an account and its group. Returns the account's home, which nobody else may enter.
    pub fn add(&self, login: &str, uid: u32) -> PathBuf {
        let home = self.private_folder(login, uid);
        self.append("passwd", &format!("{login}:x:{uid}:{uid}::{}:/bin/sh", home.display()));
        self.add_group(login, uid, "");
        home
    }

    /// `members` is a comma-separated list.
    pub fn add_group(&self, name: &str, gid: u32, members: &str) {
        self.append("group", &format!("{name}:x:{gid}:{members}"));
    }

    pub fn remove_last_group(&self) {
        let path = self.0.path().join("group");
        let groups = std::fs::read_to_string(&path).unwrap();
        std::fs::write(path, format!("{}\n", groups.trim_end().rsplit_once('\n').unwrap().0))
            .unwrap();
    }

    pub fn private_folder(&self, name: &str, uid: u32) -> PathBuf {
        let dir = self.0.path().join(name);
        std::fs::create_dir(&dir).unwrap();
        std::fs::set_permissions(&dir, Permissions::from_mode(0o700)).unwrap();
        chown(&dir, Some(uid), Some(uid)).unwrap();
        dir
    }

    /// `command`, as the account `login` and with no rights beyond its own.
    pub fn run_as(&self, login: &str, command: &Command) -> Command {
        let dropping = ["setpriv", "--reuid", login, "--regid", login, "--init-groups"];
        super::wrapped(&[&self.wrapper()[..], &dropping].concat(), command)
    }

    /// A command that runs the rest of its arguments with these accounts.
    pub fn wrapper(&self) -> [&str; 6] {
        let script = r#"mount --bind "$0/passwd" /etc/passwd && mount --bind "$0/group" /etc/group && exec "$@""#;
        ["unshare", "--mount", "sh", "-c", script, self.0.path().to_str().unwrap()]
    }
}
