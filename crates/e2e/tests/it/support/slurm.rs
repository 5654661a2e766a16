//! Shells whose Slurm commands are Berth's, or those of a real Slurm of one node.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::agent::SharedDir;
use super::cluster::{Cluster, Spawned};
use super::{CommandOutput, berth, eventually, run, tools, without_settings};

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
pub const FIRST_JOB_ID: u32 = 700_000;
pub const NODE_CPUS: &str = "16";

#[derive(Clone)]
pub struct Shell(Vec<(&'static str, String)>);

impl Shell {
    /// Links the commands in `dir`.
    pub fn of_berth(cluster: &Cluster, token: &str, dir: &SharedDir) -> Self {
        let links = dir.path("bin");
        run(berth().args(["slurm", "link"]).arg(&links), "").ok();
        Self(vec![
            ("PATH", format!("{}:{SYSTEM_PATH}", links.display())),
            ("BERTH_SERVER", cluster.variable("BERTH_SERVER")),
            ("BERTH_TOKEN", token.to_owned()),
        ])
    }

    pub fn program(&self, name: &str, folder: &Path) -> Command {
        let mut command = Command::new(name);
        without_settings(&mut command)
            .envs(self.0.clone())
            .env("NO_PROXY", "*")
            .current_dir(folder);
        command
    }

    pub fn command(&self, folder: &Path, script: &str) -> Command {
        let mut command = self.program("bash", folder);
        command.args(["-c", script]);
        command
    }

    pub fn run(&self, folder: &Path, script: &str) -> CommandOutput {
        run(&mut self.command(folder, script), "")
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_str().unwrap().split('.').next().unwrap().to_owned()
}

/// Its node has the feature `fast` and two pretend cards, in the partition `main`. It listens on loopback.
pub struct RealSlurm {
    pub shell: Shell,
    daemons: Vec<Spawned>,
    dir: TempDir,
}

impl RealSlurm {
    /// Without accounting, it is set as Slurm's guide to high throughput says.
    pub fn start(has_accounting: bool) -> Option<Self> {
        let programs = ["slurmctld", "slurmd", "slurmdbd", "munged", "mariadbd"];
        if !tools::is_root("run Slurm")
            || !programs.into_iter().all(|name| tools::find(name).is_some())
        {
            return None;
        }
        let dir = TempDir::new().unwrap();
        let home = dir.path().display().to_string();
        let host = host_name();
        let shell = Shell(vec![
            ("PATH", format!("{SYSTEM_PATH}:/usr/sbin")),
            ("SLURM_CONF", format!("{home}/slurm.conf")),
            ("MYSQL_UNIX_PORT", format!("{home}/db.sock")),
        ]);
        let mut slurm = Self { shell, daemons: Vec::new(), dir };

        let [controller, node, database] = [(); 3].map(|()| tools::free_port());
        let common = format!(
            "AuthType=auth/munge AuthInfo=socket={home}/munge.sock SlurmUser=root CommunicationParameters=NoInAddrAny,NoCtldInAddrAny"
        );
        let mut settings = format!(
            "{common} ClusterName=berth SlurmctldHost={host} SlurmctldPort={controller} SlurmdPort={node}
             StateSaveLocation={home}/state SlurmdSpoolDir={home}/spool PlugStackConfig=/dev/null MailProg=/bin/true
             SlurmctldPidFile={home}/slurmctld.pid SlurmdPidFile={home}/slurmd.pid SlurmdParameters=config_overrides
             ProctrackType=proctrack/pgid TaskPlugin=task/none MpiDefault=none JobAcctGatherType=jobacct_gather/none
             SelectType=select/cons_tres SelectTypeParameters=CR_CPU_Memory DefMemPerCPU=100 ReturnToService=2 GresTypes=gpu
             MaxArraySize=100001 MaxJobCount=200000 MessageTimeout=60 FirstJobId={FIRST_JOB_ID} SchedulerType=sched/builtin "
        );
        settings += &match has_accounting {
            true => format!(
                "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
                 AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=127.0.0.1
                 AccountingStoragePort={database} AccountingStoragePass={home}/munge.sock"
            ),
            false => "SchedulerParameters=defer,batch_sched_delay=20,sched_min_interval=2000000 SlurmctldDebug=error".to_owned(),
        };
        let node = format!(
            "NodeName={host} CPUs={NODE_CPUS} RealMemory=16000 Features=fast Gres=gpu:a100:2"
        );
        slurm.write("slurm.conf", &settings, &[&node, "PartitionName=main Nodes=ALL Default=YES"]);
        slurm.write(
            "gres.conf",
            "",
            &["Name=gpu Type=a100 File=/dev/null", "Name=gpu Type=a100 File=/dev/zero"],
        );

        slurm.shell.run(slurm.dir.path(), "mungekey --create --keyfile munge.key && mkdir db").ok();
        let files = ["key", "pid", "seed"]
            .map(|kind| format!("--{kind}-file={home}/munge.{kind}"))
            .join(" ");
        slurm.spawn(
            &format!(
                "munged --foreground --force --num-threads=10 --socket={home}/munge.sock {files}"
            ),
            "test -e munge.sock",
        );
        if has_accounting {
            let flags = "--no-defaults --user=root --skip-networking --skip-grant-tables";
            slurm.spawn(
                &format!("mariadbd {flags} --datadir={home}/db --socket={home}/db.sock"),
                "test -e db.sock",
            );
            let settings = format!(
                "{common} DbdHost={host} DbdPort={database} PidFile={home}/slurmdbd.pid StorageHost=localhost StorageType=accounting_storage/mysql"
            );
            slurm.write("slurmdbd.conf", &settings, &[]);
            slurm.spawn("slurmdbd -D", "sacctmgr show cluster");
        }
        slurm.spawn("slurmctld -D", "true");
        slurm.spawn("slurmd -D", "sinfo -h -o %t | grep -x idle");
        Some(slurm)
    }

    /// Each of `settings` gets a line.
    fn write(&self, name: &str, settings: &str, lines: &[&str]) {
        let path = self.dir.path().join(name);
        File::options().create_new(true).write(true).mode(0o600).open(&path).unwrap();
        fs::write(
            path,
            Vec::from_iter(settings.split_whitespace().chain(lines.iter().copied())).join("\n")
                + "\n",
        )
        .unwrap();
    }

    fn spawn(&mut self, daemon: &str, is_ready: &str) {
        let process = self
            .shell
            .command(self.dir.path(), &format!("exec {daemon} >>log 2>&1 </dev/null"))
            .spawn();
        self.daemons.push(Spawned(process.unwrap()));
        eventually(&format!("{daemon} is ready"), || {
            (self.shell.run(self.dir.path(), is_ready).code == Some(0)).then_some(())
        });
    }
}

impl Drop for RealSlurm {
    /// Its jobs would outlive it.
    fn drop(&mut self) {
        let script = "scancel -p main -t running; for _ in $(seq 45); do test -z \"$(squeue -h -t r,cg)\" && break; sleep 1; done";
        self.shell.run(self.dir.path(), script);
    }
}
