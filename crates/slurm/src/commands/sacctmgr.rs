//! `sacctmgr`, which only lists: queues as accounts, and priority classes as QOS.

use anyhow::bail;
use berth_api::Resource;
use berth_client::Client;
use berth_slurm_syntax::flags::Flags;
use berth_slurm_syntax::names::object_name;

use crate::cluster::{self, Queues};
use crate::output::{self, CLUSTER, COMMON_FLAGS, Context, Operands};
use crate::table::{self, RuledField};

const FLAGS: &str =
    "associations/s immediate/i noheader/n parsable/p parsable2/P quiet/Q readonly/r verbose/v";
const ENTITIES: [(&str, &str); 5] = [
    ("accounts", "Account,Descr"),
    ("associations", "Cluster,Account,User,Partition,QOS"),
    ("clusters", "Cluster"),
    ("qos", "Name,Priority"),
    ("users", "User,DefaultAccount"),
];

#[derive(Clone, Default)]
struct Row {
    account: String,
    default_account: String,
    user: String,
    qos: String,
    priority: String,
}

static FIELDS: [RuledField<Row>; 9] = [
    ("Account", 10, |row| row.account.clone()),
    ("Cluster", 10, |_| CLUSTER.to_owned()),
    ("DefaultAccount", 10, |row| row.default_account.clone()),
    ("Descr", 20, |row| row.account.clone()),
    ("Name", 10, |row| row.qos.clone()),
    ("Partition", 10, |_| String::new()),
    ("Priority", 10, |row| row.priority.clone()),
    ("QOS", 20, |row| row.qos.clone()),
    ("User", 10, |row| row.user.clone()),
];

fn qos(client: &Client) -> anyhow::Result<Vec<Row>> {
    let row =
        |name: &str, priority: String| Row { qos: name.to_owned(), priority, ..Row::default() };
    let classes = cluster::items(client, Resource::PriorityClasses)?;
    let mut rows = Vec::from_iter(
        classes.iter().map(|class| row(cluster::name_of(class), class["value"].to_string())),
    );
    if rows.iter().all(|row| row.qos != "normal") {
        rows.insert(0, row("normal", 0.to_string()));
    }
    Ok(rows)
}

/// The queues that the caller's token names, or else all. Those of other users are not known.
fn associations(client: &Client, user: String) -> anyhow::Result<Vec<Row>> {
    let caller = cluster::caller(client)?;
    let queues = Queues::read(client)?;
    let usable = queues
        .leaves()
        .filter(|queue| caller.queues.is_empty() || caller.queues.iter().any(|name| name == queue));
    let of_user = Row {
        default_account: cluster::default_queue(client)?,
        qos: Vec::from_iter(qos(client)?.into_iter().map(|row| row.qos)).join(","),
        user,
        ..Row::default()
    };
    // A tool looks for the account that its user has typed, which is spelt as it was in Slurm.
    Ok(usable
        .map(|queue| Row { account: queues.slurm_name(queue).to_owned(), ..of_user.clone() })
        .collect())
}

pub fn run(context: Context, words: &[String]) -> anyhow::Result<u8> {
    let flags = Flags::new(&[COMMON_FLAGS, FLAGS], &[]);
    let usage =
        Operands::Any("list|show account|association|cluster|qos|user [NAME] [format=FIELDS]");
    let Some(parsed) = context.parse(&flags, words, usage)? else { return Ok(0) };
    let is = |word: &str, whole: &str| word.len() >= 2 && whole.starts_with(&word.to_lowercase());
    let [verb, entity, conditions @ ..] = &parsed.operands[..] else {
        bail!("write list or show, and what to list; see --help")
    };
    if !is(verb, "list") && !is(verb, "show") {
        bail!(
            "Berth supports only list and show, and not {verb:?}; queues and tokens are changed with `berth apply` and `berth token`"
        );
    }
    let Some((entity, mut fields)) = ENTITIES.into_iter().find(|(name, _)| is(entity, name)) else {
        bail!("Berth does not support listing {entity:?}");
    };

    let mut has_associations = parsed.has("associations") || entity != "users";
    let mut user = output::login();
    let mut names = Vec::new();
    for condition in conditions {
        match condition.split_once('=').unwrap_or(("name", condition)) {
            (_, word) if word.eq_ignore_ascii_case("where") => {}
            (_, word) if word.eq_ignore_ascii_case("withassoc") => has_associations = true,
            (key, value) if is(key, "format") => fields = value,
            (key, value) if is(key, "users") || (is(key, "names") && entity == "users") => {
                user = value.to_owned()
            }
            (key, value) if is(key, "names") || is(key, "accounts") => {
                names.extend(value.split(',').map(object_name))
            }
            (key, _) if is(key, "clusters") => {}
            (key, _) => bail!("Berth does not support the condition {key:?}"),
        }
    }
    table::print_ruled(&parsed, fields, &FIELDS, || {
        let client = context.client()?;
        let mut rows = match entity {
            "clusters" => return Ok(vec![Row::default()]),
            "qos" => qos(&client)?,
            _ => associations(&client, user)?,
        };
        rows.retain(|row| {
            names.is_empty()
                || names.contains(&object_name(if entity == "qos" {
                    &row.qos
                } else {
                    &row.account
                }))
        });
        rows.truncate(if has_associations { rows.len() } else { 1 });
        Ok(rows)
    })?;
    Ok(0)
}
