"""What customers order and what they write. No item and no sentence is in two splits."""

SPLITS = ("train", "valid", "test")

#: Each team's items, for each split in turn.
_ITEMS = {
    "clothing": (
        "shirt, jacket, sweater, dress, skirt, coat, scarf, jeans, socks, gloves, hat, boots, shorts, vest, pajamas, "
        "raincoat, sandals, belt, tie, swimsuit, leggings, mittens, robe, suit",
        "hoodie, slippers, gown, cap, tights, overcoat, tunic, pullover",
        "blouse, trousers, cardigan, sneakers, blazer, pants, sweatshirt, parka, stockings, shawl",
    ),
    "electronics": (
        "laptop, phone, camera, printer, monitor, keyboard, speaker, charger, router, television, radio, microphone, "
        "calculator, scanner, battery, drone, modem, amplifier, smartwatch, hard drive, game console, remote control, "
        "earbuds, cable",
        "computer, webcam, camcorder, power adapter, joystick, memory card, headset, antenna",
        "headphones, projector, smartphone, stereo, USB stick, graphics card, DVD player, laser pointer, iPad, "
        "GPS receiver",
    ),
    "food": (
        "bread, cheese, coffee, rice, apples, pasta, honey, chocolate, tea, butter, cookies, salmon, bananas, cereal, "
        "soup, milk, sausages, almonds, cake, tomatoes, olives, flour, jam, pizza",
        "noodles, grapes, ham, crackers, lentils, muffins, carrots, tuna",
        "yogurt, oranges, bacon, biscuits, potatoes, peanuts, oatmeal, strawberries, beef, lemonade",
    ),
    "furniture": (
        "sofa, table, chair, bed, desk, bookshelf, cabinet, stool, bench, dresser, mattress, shelf, crib, recliner, "
        "nightstand, sideboard, futon, bunk bed, rocking chair, dining table, footstool, headboard, TV stand, "
        "chest of drawers",
        "cupboard, loveseat, cot, bar stool, side table, daybed, office chair, shelving unit",
        "couch, armchair, bookcase, wardrobe, ottoman, writing desk, bed frame, kitchen table, filing cabinet, "
        "lounge chair",
    ),
}

#: Each kind of complaint's sentences, likewise.
_COMPLAINTS = {
    "damaged": (
        "It arrived broken.|My order came damaged.|The box was crushed and so is what was inside.|"
        "It was ruined when I opened the parcel.|It came in pieces.|There is a big hole in it.|"
        "It got soaked on the way and is spoiled.|What you sent is faulty.|I unpacked it and it is cracked.|"
        "It is badly scratched.|The thing I got is defective.|It showed up smashed.|It fell apart in my hands.|"
        "It is covered in stains.|One side of it is dented.|It was split open when it got here.|"
        "The courier dropped it and wrecked it.|I received it in terrible condition.|Part of it has snapped off.|"
        "It looks like someone stepped on it.",
        "It reached me all torn.|My purchase is squashed flat.|I opened the box and found it destroyed.|"
        "It has a crack down the middle.|The one you delivered is in bad shape.|It turned up burnt.",
        "It was shattered inside the package.|The item is ripped.|What I received is bent and battered.|"
        "Something broke it in the mail.|It came with serious damage.|The product was mangled on delivery.|"
        "I found it full of dents and scratches.|My parcel was wet and the contents are ruined.",
    ),
    "late": (
        "It has not arrived.|My order is late.|I am still waiting for my parcel.|Where is my package?|"
        "Nothing has come yet.|It was due last week.|The delivery never showed up.|I have been waiting for ten days.|"
        "When will it get here?|The courier did not come.|There is no sign of it.|Is it lost in the mail?|"
        "It should have been here on Monday.|Why is shipping so slow?|I never got it.|My parcel is missing.|"
        "It seems to be stuck at the depot.|Has it even been sent?|The delivery date has passed.|"
        "I keep checking the door, and nothing.",
        "It still has not turned up.|How much longer must I wait?|My purchase is overdue.|"
        "No box has reached me.|I expected it days ago.|Did you forget to ship it?",
        "I have not received anything.|The shipment is delayed.|Three weeks and still no package.|"
        "Can you tell me where it is?|It was supposed to come yesterday.|Nobody has delivered it so far.|"
        "Why is it taking so long?|My mailbox is still empty.",
    ),
    "unwanted": (
        "I changed my mind.|I do not want it any more.|I ordered it by mistake.|I found a cheaper one elsewhere.|"
        "It is fine, but I do not need it.|I would like my money back.|I already have one.|It is not to my taste.|"
        "I regret buying it.|Please take it back.|I cannot afford it after all.|It was a gift and she dislikes it.|"
        "I have no use for it.|I want to return it.|I bought two by accident.|On second thought, I will pass.|"
        "I just do not like it.|I chose the wrong one.|My plans changed, so it can go back.|I prefer another brand.",
        "I decided against it.|I wish I had not ordered it.|We no longer need this.|"
        "May I send it back?|It does not suit me.|I clicked buy without thinking.",
        "I have had second thoughts.|I would rather not keep it.|It turns out I own one already.|"
        "This purchase was an error on my part.|I am not interested in it now.|Can I give it back?|"
        "I realised it is unnecessary.|I saw a better deal and want to cancel.",
    ),
}

TEAMS, PROBLEMS = tuple(_ITEMS), tuple(_COMPLAINTS)


def items(team: str, split: str) -> list[str]:
    return _ITEMS[team][SPLITS.index(split)].split(", ")


def complaints(problem: str, split: str) -> list[str]:
    return _COMPLAINTS[problem][SPLITS.index(split)].split("|")
