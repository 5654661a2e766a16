//! Made-up traces in the openb format, for tests and benchmarks that must not need outside data.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// (weight, millicores, MiB, cards, model)
const MACHINES: [(u32, u32, u32, u32, &str); 5] = [
    (45, 96_000, 393_216, 8, "A100"),
    (30, 104_000, 524_288, 2, "T4"),
    (10, 16_000, 122_880, 2, "P100"),
    (10, 32_000, 131_072, 4, "V100"),
    (5, 128_000, 786_432, 8, "H100"),
];

#[derive(Clone, Copy, Debug)]
pub enum Mix {
    /// Whole cards, shares and CPU-only pods, in about 150 shapes of which a few are common.
    Lab,
    /// One to eight whole cards.
    Training,
    /// Every pod has its own size.
    Varied,
}

pub fn nodes(count: usize) -> String {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let rows = (0..count).map(|number| {
        let (_, cpu, memory, cards, model) =
            MACHINES.choose_weighted(&mut random, |machine| machine.0).unwrap();
        format!("node-{number},{cpu},{memory},{cards},{model}\n")
    });
    rows.fold("sn,cpu_milli,memory_mib,gpu,model\n".to_owned(), |csv, row| csv + &row)
}

pub fn pods(count: usize, mix: Mix) -> String {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    let rows = (0..count).map(|number| {
        let (cpu, memory, cards, milli) = draw(&mut random, mix);
        format!("pod-{number},{cpu},{memory},{cards},{milli}\n")
    });
    rows.fold("name,cpu_milli,memory_mib,num_gpu,gpu_milli\n".to_owned(), |csv, row| csv + &row)
}

/// Each choice is twice as likely as the next.
fn skewed<T: Copy>(random: &mut ChaCha8Rng, choices: &[T]) -> T {
    choices[(random.random::<u32>().trailing_zeros() as usize).min(choices.len() - 1)]
}

fn draw(random: &mut ChaCha8Rng, mix: Mix) -> (u32, u32, u32, u32) {
    let cpu = skewed(random, &[8000, 4000, 12_000, 3000, 16_000]);
    let gib = skewed(random, &[32, 16, 48]);
    match (mix, random.random_range(0..100)) {
        (Mix::Varied, _) => (
            random.random_range(500..9000),
            random.random_range(1000..40_000),
            1,
            random.random_range(1..=1000),
        ),
        (Mix::Training, _) | (Mix::Lab, 0..2) => {
            let cards = skewed(random, &[1, 2, 4, 8]);
            (cards * 8000, cards * 32_768, cards, 1000)
        }
        (Mix::Lab, 2..14) => (2 * cpu, gib * 1024, 0, 0),
        (Mix::Lab, 14..60) => (cpu, gib * 1024, 1, 1000),
        (Mix::Lab, _) => (
            cpu / 2,
            gib * 512,
            1,
            *[810, 470, 320, 650, 230, 160, 50, 590].choose(random).unwrap(),
        ),
    }
}
