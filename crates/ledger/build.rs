//! Makes the query macros read `.sqlx`, so that a build needs no database.

fn main() {
    // The migrations are compiled in.
    println!("cargo:rerun-if-changed=../../migrations");
    println!("cargo:rerun-if-env-changed=SQLX_OFFLINE_DIR");
    // `scripts/prepare-sql` sets this variable. In any other build, a `DATABASE_URL` belongs to
    // another program.
    if std::env::var_os("SQLX_OFFLINE_DIR").is_none() {
        println!("cargo:rerun-if-changed=.sqlx");
        println!("cargo:rustc-env=SQLX_OFFLINE=true");
    }
}
