//! Faults on the processes of `berth up`.

use std::time::Duration;

use rustix::process::Signal;
use sqlx::{Connection, PgConnection};

use super::FaultTarget;
use crate::support::cluster::{Cluster, is_alive, last_text, send};
use crate::support::{CommandOutput, eventually, run};

const CUT: &str = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
                   WHERE backend_type = 'client backend' AND application_name <> '' AND pid <> pg_backend_pid()";

#[derive(Debug)]
pub enum Fault {
    Kill(String),
    Freeze(String),
    CutConnections,
    ExhaustConnections,
}

impl FaultTarget for Cluster {
    type Fault = Fault;

    fn faults(&self) -> Vec<Fault> {
        let of_process = |name: String| [Fault::Kill(name.clone()), Fault::Freeze(name)];
        let of_processes = self.processes().into_iter().flat_map(of_process);
        of_processes.chain([Fault::CutConnections, Fault::ExhaustConnections]).collect()
    }

    fn inject(&self, fault: &Fault, outage: Duration) {
        match fault {
            Fault::Kill(name) => {
                let killed = self.signal(name, Signal::KILL);
                eventually("it is started again", || {
                    Some(self.pid(name)).filter(|pid| *pid != killed && is_alive(*pid))
                });
            }
            Fault::Freeze(name) => {
                let frozen = self.signal(name, Signal::STOP);
                std::thread::sleep(outage);
                send(frozen, Signal::CONT);
            }
            Fault::CutConnections => {
                self.count(CUT);
            }
            Fault::ExhaustConnections => {
                let url = self.variable("BERTH_DATABASE_URL");
                let connect = || self.runtime.block_on(PgConnection::connect(&url)).ok();
                let mut taken: Vec<_> = std::iter::from_fn(connect).take(1000).collect();
                self.runtime.block_on(sqlx::query(CUT).execute(&mut taken[0])).unwrap();
                taken.extend(std::iter::from_fn(connect).take(1000));
                std::thread::sleep(outage);
            }
        }
    }

    fn berth(&self, arguments: &str, input: &str) -> CommandOutput {
        run(&mut self.command(arguments), input)
    }

    fn query(&self, statements: &str) -> String {
        last_text(&self.runtime, &self.variable("BERTH_DATABASE_URL"), statements)
    }
}
