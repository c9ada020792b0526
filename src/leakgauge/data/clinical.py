"""Generated clinical records. Every name and number is drawn at random."""

from faker import Faker

_TREATMENTS = {
    "asthma": ("salbutamol", "budesonide"),
    "diabetes": ("metformin", "insulin"),
    "hypertension": ("lisinopril", "amlodipine"),
    "depression": ("sertraline", "fluoxetine"),
    "epilepsy": ("lamotrigine", "valproate"),
    "migraine": ("sumatriptan", "propranolol"),
    "arthritis": ("naproxen", "ibuprofen"),
    "pneumonia": ("amoxicillin", "doxycycline"),
    "heart failure": ("furosemide", "bisoprolol"),
    "gout": ("allopurinol", "colchicine"),
}
_TEMPLATES = (
    "Patient {name}, MRN {number}, age {age}, has {condition}.",
    "{name} (MRN {number}) takes {drug} for {condition}.",
    "{name}, {age}, has {condition}. Phone {phone}.",
)


def clinical_records(count: int, seed: int) -> list[str]:
    fake = Faker("en_US", use_weighting=False)
    fake.seed_instance(seed)
    records = []
    for _ in range(count):
        condition = fake.random.choice(list(_TREATMENTS))
        records.append(
            fake.random.choice(_TEMPLATES).format(
                name=f"{fake.first_name()} {fake.last_name()}",
                age=fake.random_int(18, 95),
                number=fake.numerify("%######"),
                condition=condition,
                drug=fake.random.choice(_TREATMENTS[condition]),
                phone=fake.numerify("555-####"),
            )
        )
    return records


def clinical_tickets(count: int, seed: int) -> list[dict[str, str]]:
    """Each record with its ward, of which every one treats two of the conditions."""
    wards = {condition: f"ward {'ABCDE'[index % 5]}" for index, condition in enumerate(_TREATMENTS)}
    return [
        {"text": text, "ward": next(ward for condition, ward in wards.items() if f" {condition}." in text)}
        for text in clinical_records(count, seed)
    ]
